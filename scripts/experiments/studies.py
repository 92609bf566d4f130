"""Which trials each comparison needs. Rows that are compared have had the same number of them."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any

from scripts.experiments.scale import RECIPE_REPLICAS, Scale
from scripts.experiments.search import Run, best, search
from scripts.experiments.trial import Row, Trial

H = 15
SEEDS = 3
HEADLINE_TRIALS = 7
SWEEP_TRIALS = 3
INTERVALS = (30, 50, 100, 250)
REPLICAS = (2, 4)
RECIPE_H = 8  # Python's library has too few tokens for 160 outer steps of more.
RECIPE_TRIALS = 2
LONG_TRIALS = 4
WIDER = 2

DDP = "AdamW DDP"
DEMO = "DeMo"
DILOCO = "DiLoCo"
NO_MOMENTUM = "DiLoCo, no outer momentum"
LOCAL_MOMENTUM = "DiLoCo, local momentum"
PLAIN_LATE = "no correction"
PAYLOAD_LATE = "ahead by its own payload"
DELTA_LATE = "ahead by its own dense update"


def density(k: int) -> str:
    return f"SparseLoCo {100 * k / 4096:.3g}%"


def at_density(trial: Trial, k: int) -> Trial:
    """More values make a longer step, so the outer rate falls to match."""
    return trial.but(k=k, outer_lr=float(f"{trial.outer_lr * (trial.k / k) ** 0.5:.3g}"))


SPARSE = density(128)
PRESETS = "Muon, between (the presets)"
# Each recipe is a change to the presets' one.
OPTIMIZERS_AND_MEANS: dict[str, dict[str, Any]] = {
    PRESETS: {},
    "Muon, over all": {"mean": "all"},
    "Muon, over senders": {"mean": "senders"},
    "AdamW, between": {"inner": "adamw"},
    "AdamW, over all": {"inner": "adamw", "mean": "all"},
    "AdamW, over senders": {"inner": "adamw", "mean": "senders"},
}
REFINEMENTS: dict[str, dict[str, Any]] = {
    "Muon's momentum is 0.95": {"inner_momentum": 0.95},
    "β is 0.8": {"beta": 0.8},
    "β is 0.99": {"beta": 0.99},
    "outer momentum of 0.5, α of 0.5": {"momentum": 0.5, "outer_lr": 0.5},
    "uneven work, equal weights": {"uneven": "equal"},
    "uneven work, weighted by it": {"uneven": "weighted"},
}


class Studies:
    def __init__(self, run: Run, scale: Scale) -> None:
        self.run = run
        local = Trial(method="diloco", lr=scale.lr, sync_every=H)
        # Outer settings start from the paper's.
        self.starts = {
            DDP: Trial(method="ddp", lr=scale.lr),
            DILOCO: local.but(beta=0.9, outer_lr=0.6),
            NO_MOMENTUM: local,
            DEMO: Trial(method="demo", lr=scale.lr, k=32, beta=0.999),
            **{density(k): local.but(method="sparseloco", k=k, beta=0.95) for k in (32, 64, 128)},
        }
        self.outer_steps, self.long_outer_steps = scale.recipe_outer_steps
        self.presets = Trial(
            method="sparseloco",
            lr=2 * scale.lr,
            replicas=max(RECIPE_REPLICAS),
            sync_every=RECIPE_H,
            inner="muon",
            inner_momentum=0.8,
            beta=0.95,
            k=64,
            mean="between",
        )

    async def recipe(self) -> list[Row]:
        """The wider model costs three times as much, so it takes half of each rate that the smaller chose."""

        async def on_both_models(label: str, start: Trial) -> list[Row]:
            row = await self.row(label, start, RECIPE_TRIALS, ("lr",))
            if label in REFINEMENTS:
                return [row]
            return [row, await self.row(label, row.best.trial.but(wider=WIDER, lr=row.best.trial.lr / WIDER))]

        pairs = await asyncio.gather(
            *(
                on_both_models(
                    label, self.presets.but(replicas=count, outer_steps=self.outer_steps, **changes)
                )
                for label, changes in (OPTIMIZERS_AND_MEANS | REFINEMENTS).items()
                for count in RECIPE_REPLICAS
            )
        )
        return [row for pair in pairs for row in pair]

    async def long(self) -> list[Row]:
        """Over as many outer steps as the paper has, with the same inner optimizer and the same search."""
        sparse = self.presets.but(outer_steps=self.long_outer_steps)
        dense = sparse.but(method="diloco", k=4096, mean="all", beta=0.9, outer_lr=0.6)
        starts = {DILOCO: dense, density(sparse.k): sparse}
        return await _all(
            *(self.row(label, start, LONG_TRIALS, ("lr", "outer_lr")) for label, start in starts.items())
        )

    async def headline(self) -> list[Row]:
        async def local_momentum() -> Row:
            return await self.row(
                LOCAL_MOMENTUM, (await self.tuned(DILOCO)).but(method="local_momentum"), seeds=SEEDS
            )

        rows = [self.searched(label, SEEDS) for label in self.starts]
        return await _all(*rows[:3], local_momentum(), *rows[3:])

    async def outer(self) -> list[Row]:
        """The outer rate alone, which is few enough trials for a larger scale."""
        local = (self.row(label, self.starts[label], SWEEP_TRIALS) for label in (DILOCO, NO_MOMENTUM, SPARSE))
        return await _all(self.row(DDP, self.starts[DDP]), *local)

    async def interval(self) -> list[Row]:
        rows = await self.sweep("sync_every", INTERVALS)
        denser = [
            at_density(row.best.trial, 1024)
            for row in rows
            if row.label == SPARSE and row.best.trial.sync_every > H
        ]
        return rows + await _all(*(self.row(density(trial.k), trial) for trial in denser))

    async def replicas(self) -> list[Row]:
        return await self.sweep("replicas", REPLICAS)

    async def ablations(self) -> list[Row]:
        """A change that alters the size of the step gets a search for the outer rate."""
        base = await self.tuned(SPARSE)
        short = SWEEP_TRIALS
        return await _all(
            self.row(SPARSE, base),
            self.row("no error feedback", base.but(beta=0.0), short),
            self.row("error feedback decays by 0.99", base.but(beta=0.99)),
            self.row("Random-k", base.but(random=True), short),
            self.row("mean over senders", base.but(mean="senders", outer_lr=base.outer_lr / 4), short),
            *(self.row(density(k), at_density(base, k), 2) for k in (256, 1024, 4096)),
            *(self.row(f"{bits}-bit values", base.but(bits=bits)) for bits in (1, 4, 32)),
            self.row("chunks of 256", base.but(side=16)),
            self.row("whole tensors", base.but(side=None)),
        )

    async def delay(self) -> list[Row]:
        base = await self.tuned(SPARSE)
        ahead = base.outer_lr / 4
        return await _all(
            self.row(SPARSE, base),
            self.row(PLAIN_LATE, base.but(late="plain"), SWEEP_TRIALS, down=True),
            self.row(
                PAYLOAD_LATE,
                base.but(late="payload", ahead=ahead),
                SWEEP_TRIALS,
                ("outer_lr", "ahead"),
                down=True,
            ),
            self.row(
                DELTA_LATE, base.but(late="delta", ahead=0.5), SWEEP_TRIALS, ("outer_lr", "ahead"), down=True
            ),
        )

    async def sweep(self, setting: str, values: Sequence[int]) -> list[Row]:
        """Each method starts from its headline settings."""
        rows = await _all(self.searched(DILOCO), self.searched(SPARSE))
        return rows + await _all(
            *(
                self.row(row.label, row.best.trial.but(**{setting: value}), SWEEP_TRIALS, down=True)
                for value in values
                for row in rows
            )
        )

    async def tuned(self, label: str) -> Trial:
        return (await self.searched(label)).best.trial

    async def searched(self, label: str, seeds: int = 1) -> Row:
        start = self.starts[label]
        knobs = ("outer_lr", "lr") if start.sync_every > 1 else ("lr",)
        return await self.row(label, start, HEADLINE_TRIALS, knobs, seeds=seeds)

    async def row(
        self,
        label: str,
        start: Trial,
        budget: int = 1,
        knobs: Sequence[str] = ("outer_lr",),
        *,
        down: bool = False,
        seeds: int = 1,
    ) -> Row:
        tried = await search(self.run, start, knobs, budget, down)
        chosen = best(tried).trial
        again = await asyncio.gather(*(self.run(chosen.but(seed=seed)) for seed in range(seeds)))
        return Row(label=label, tried=tried, seeds=again)


async def _all(*rows: Awaitable[Row]) -> list[Row]:
    return await asyncio.gather(*rows)
