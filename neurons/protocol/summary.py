"""How a run trains, in short. `run create`, `doctor` and `status` all say it alike."""

from neurons.protocol.manifest import OPTIMIZER_TITLES, DataSpec, InnerSpec


def options(inner: InnerSpec, steps: int, data: DataSpec) -> dict[str, object]:
    return {
        "optimizer": inner.optimizer,
        "schedule": inner.schedule,
        "decay_from": inner.decay_from(steps),
        "final_data_from": data.final.from_step if data.final else None,
    }


def training(inner: InnerSpec, steps: int, data: DataSpec) -> str:
    if (start := inner.decay_from(steps)) is not None:
        rate = f"a stable rate that decays from step {start:,}"
    else:
        rate = "cosine decay" if inner.schedule == "cosine" else "a stable rate to the end"
    final = f"; final data from step {data.final.from_step:,}" if data.final else ""
    return f"{OPTIMIZER_TITLES[inner.optimizer]} at {inner.lr:g}, with {rate}{final}"
