"""What a position costs on real updates: in the Rice code, and in codes that learn rows and columns.

Trains the demo's model, or a pretrained one, on Python's standard library. The adaptive figures are what an
ideal arithmetic coder would spend, side information included. docs/results.md has the results.
"""

import argparse
import math
from collections import Counter
from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparseloco
from neurons.corpus import text
from neurons.protocol.manifest import InnerSpec, OuterSpec
from neurons.sandbox import demo
from neurons.sandbox.tiny_run import TinyRun
from neurons.training import model
from sparseloco import kernels
from sparseloco.layout import Ints, Segment

KS = (32, 64, demo.K)
PRIORS = (0.5, 2.0, 8.0, 32.0)  # how many values it takes to convince a code that a row or a column differs
SEGMENTS = 24  # the most that are measured in one payload
CORPUS_CHARS = 4_000_000
CODES = ("Rice", "best Rice", "uniform", "rows", "columns", "both")


def demo_model() -> tuple[nn.Module, Tensor, InnerSpec]:
    recipe = TinyRun(outer=OuterSpec(steps=1), uids=1)
    texts = text.read_corpus(None, CORPUS_CHARS).texts
    rows = text.sequences(texts, text.train_tokenizer(texts, recipe.vocabulary), recipe.sequence_length)
    spec = model.describe(recipe.architecture, vocab_size=recipe.vocabulary, **recipe.sizes)
    return model.build(spec), torch.from_numpy(rows).long(), recipe.inner


def pretrained(name: str) -> tuple[nn.Module, Tensor, InnerSpec]:
    tokenizer, length = AutoTokenizer.from_pretrained(name), 64
    texts = text.read_corpus(None, CORPUS_CHARS // 4).texts
    tokens = torch.tensor([token for row in tokenizer(texts, verbose=False)["input_ids"] for token in row])
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return network, rows, InnerSpec(steps=5, batch=4, lr=1e-4, warmup_steps=0)


def train(
    network: nn.Module, rows: Tensor, inner: InnerSpec, replicas: int, windows: int
) -> Iterator[dict[int, bytes]]:
    """Each window, the first replica's update at every k. The run itself follows the demo's k."""
    params, shapes = model.parameters(network), model.shapes(model.parameters(network))
    start = {name: param.clone() for name, param in params.items()}
    optimizers = [
        torch.optim.AdamW(
            network.parameters(), inner.lr, inner.betas, inner.eps, inner.weight_decay, fused=True
        )
        for _ in range(replicas)
    ]
    compressors = [
        {k: sparseloco.Compressor(shapes, k) for k in (KS if global_model == 0 else [demo.K])}
        for global_model in range(replicas)
    ]
    for _ in range(windows):
        sent = []
        for optimizer, by_k in zip(optimizers, compressors, strict=True):
            model.overwrite(params, start)
            for _ in range(inner.steps):
                model.backward(network, rows[torch.randint(len(rows), (inner.batch,))], inner.batch)
                nn.utils.clip_grad_norm_(network.parameters(), inner.max_grad_norm)
                optimizer.step()
            network.zero_grad()
            deltas = {name: start[name] - param for name, param in params.items()}
            sent.append({k: compressor.compress(deltas) for k, compressor in by_k.items()})
        sparseloco.apply(start, [payloads[demo.K] for payloads in sent], clip=True)
        yield sent[0]


def uniform_bits(segment: Segment, position: Ints) -> float:
    """The least that any code can spend if each tile's positions are equally likely. Counts are free."""
    counts = np.diff(np.searchsorted(position, [*segment.tiles.first, segment.size]))
    pairs = zip(segment.tiles.size.tolist(), counts.tolist(), strict=True)
    return sum(math.log2(math.comb(size, count)) for size, count in pairs)


def adaptive_bits(sent: Tensor, axes: tuple[int, ...]) -> float:
    """One yes or no for each place of a matrix, row by row.

    Its odds are the segment's, scaled by how far its row or column has so far run ahead of that rate. A
    decoder knows all that, so the only side information is the choice of priors.
    """
    rate = float(sent.mean())
    if rate == 1:
        return 0.0
    seen = [(sent.cumsum(axis) - sent, rate * (torch.ones_like(sent).cumsum(axis) - 1)) for axis in axes]
    leads = [[((got + prior) / (due + prior)).log() for prior in PRIORS] for got, due in seen]
    even = torch.tensor(math.log(rate / (1 - rate)))
    nats = min(
        float(nn.functional.binary_cross_entropy_with_logits(even + sum(lead), sent, reduction="sum"))
        for lead in product(*leads)
    )
    return nats / math.log(2) + len(axes) * math.log2(len(PRIORS))


def costs(payload: sparseloco.Payload) -> dict[str, float]:
    """Bits a position, over evenly spaced segments."""
    frame, total = payload.frame, Counter[str]()
    numbers = np.flatnonzero(frame.counts)
    numbers = numbers[np.linspace(0, len(numbers) - 1, min(SEGMENTS, len(numbers))).astype(int)]
    for number in numbers:
        segment, (position, _) = payload.layout.segments[number], kernels.decode(frame, number)
        gap = np.diff(position, prepend=-1) - 1
        sent = torch.zeros(math.ceil(segment.size / segment.cols), segment.cols)
        sent.view(-1)[segment.tiles.index(position)] = 1
        bits = [
            8 * len(frame.body(number)) - 2 * len(position),
            4 + min(int(((gap >> low) + 1 + low).sum()) for low in range(16)),
            uniform_bits(segment, position),
            *(adaptive_bits(sent, axes) for axes in [(1,), (0,), (0, 1)]),
        ]
        total.update(dict(zip(CODES, map(round, bits), strict=True)))
    return {code: total[code] / int(frame.counts[numbers].sum()) for code in CODES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Hugging Face name or a folder; by default, the demo's model")
    parser.add_argument("--windows", type=int, help="20 for the demo's model, and 3 for another")
    args = parser.parse_args()
    if args.windows is not None and args.windows < 1:
        parser.error("--windows must be at least 1")
    windows = args.windows or (3 if args.model else 20)
    torch.manual_seed(0)
    try:
        network, rows, inner = pretrained(args.model) if args.model else demo_model()
    except (OSError, ValueError) as error:
        parser.error(f"--model: {error}")
    layout = sparseloco.Layout.of(model.parameters(network))

    print(f"{layout.sizes.sum():,} parameters. Bits a position; `wire` is bits a value in the whole payload.")
    print(f"{'window':>6}{'k':>5}{'wire':>8}" + "".join(f"{code:>11}" for code in CODES))
    updates = train(network, rows, inner, 1 if args.model else demo.GATHERED, windows)
    for window, by_k in enumerate(updates, 1):
        for k, data in by_k.items() if window in (1, windows) else ():
            payload = sparseloco.Payload(data, layout)
            figures = "".join(f"{bits:11.2f}" for bits in costs(payload).values())
            print(f"{window:6}{k:5}{8 * len(data) / payload.count:8.3f}{figures}", flush=True)


if __name__ == "__main__":
    main()
