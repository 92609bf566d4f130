"""Run one trial. A long one saves its state now and then, and goes on from there."""

import json
import math
import time
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import sparseloco
from neurons.common.files import replacing
from scripts.experiments import baselines, sparse
from scripts.experiments.data import Data
from scripts.experiments.network import Network
from scripts.experiments.trial import Outcome, Trial

SAVE_EVERY_S = 600.0
CURVE_POINTS = 10
CURVE_SEQUENCES = 128
METHODS: dict[str, type[baselines.Method]] = {
    "ddp": baselines.DDP,
    "demo": baselines.DeMo,
    "diloco": baselines.DiLoCo,
    "local_momentum": baselines.LocalMomentum,
    "sparseloco": sparse.SparseLoCo,
}


def method_of(network: Network, trial: Trial) -> baselines.Method:
    if (trial.bits, trial.side, trial.random) != (2, 64, False):
        return sparse.Variant(network, trial)
    if trial.momentum:
        return sparse.OuterMomentum(network, trial)
    return (sparse.Late if trial.late else METHODS[trial.method])(network, trial)


def train(
    network: Network, data: Data, trial: Trial, saved: Path, save_every_s: float = SAVE_EVERY_S
) -> Outcome:
    scale = network.scale
    method = method_of(network, trial)
    tuning_BT, reported_BT = torch.from_numpy(data.held_out.astype(np.int64)).tensor_split(2)
    order = data.order(scale, trial.seed)
    series = method.series
    began = time.process_time()
    saved_at = time.monotonic()
    if saved.exists():
        began -= _load(method, saved)
    try:
        for first in range(len(series["sent"]) * trial.sync_every, scale.steps, trial.sync_every):
            end = min(first + trial.sync_every, scale.steps)
            tokens_HRBT = data.take(order[first:end]).unflatten(1, (trial.replicas, -1))
            rates = [trial.lr * scale.rate(step) for step in range(first, end)]
            series["sent"].append(method.round(tokens_HRBT, rates))
            if CURVE_POINTS * end // scale.steps > CURVE_POINTS * first // scale.steps:
                series["curve_step"].append(end)
                series["curve_loss"].append(network.loss(method.model(), reported_BT[:CURVE_SEQUENCES]))
            if time.monotonic() - saved_at >= save_every_s:
                _save(method, saved, time.process_time() - began)
                saved_at = time.monotonic()
        losses = [network.loss(method.model(), tokens_BT) for tokens_BT in (tuning_BT, reported_BT)]
    except sparseloco.NonFiniteError:
        losses = [math.inf, math.inf]
    tuning_loss, loss = (value if math.isfinite(value) else math.inf for value in losses)
    sent = series.pop("sent")
    return Outcome(
        trial=trial,
        tuning_loss=tuning_loss,
        loss=loss,
        sent=sum(sent),
        messages=len(sent),
        series={name: [round(value, 4) for value in values] for name, values in series.items()},
        seconds=round(time.process_time() - began, 1),
    )


def _save(method: baselines.Method, path: Path, seconds: float) -> None:
    with replacing(path) as draft:
        save_file(method.state, draft, {"series": json.dumps(method.series), "seconds": str(seconds)})


def _load(method: baselines.Method, path: Path) -> float:
    """Returns the seconds that were spent before."""
    with safe_open(path, "pt") as file:
        for name, tensor in method.state.items():
            tensor.copy_(file.get_tensor(name))
        method.series.update(json.loads(file.metadata()["series"]))
        return float(file.metadata()["seconds"])
