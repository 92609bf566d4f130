"""What cheats and honest miners can expect. Each function gives one figure."""

from collections.abc import Callable
from statistics import fmean, quantiles

from gauntlet.policies.hardened import Hardened
from scripts.pay_study.field import ABSENT, FAKE, Field, Miner, Move, honest

Plan = Callable[[Miner, int], Move]
REAL = Move()


def half_of_its_windows(miner: Miner, window: int) -> Move:
    return REAL if miner.random.random() < 0.5 else FAKE


def stops_once_trusted(miner: Miner, window: int) -> Move:
    """It works until it is drawn, and then fakes until it is drawn again."""
    return FAKE if len(miner.drawn) % 2 else REAL


def serves_fakes_never(miner: Miner, window: int) -> Move:
    return Move(is_real=False, serves_after=1000) if len(miner.drawn) % 2 else REAL


def serves_fakes_late(miner: Miner, window: int) -> Move:
    return Move(is_real=False, serves_after=2) if len(miner.drawn) % 2 else REAL


def hides_fakes_when_drawn(miner: Miner, window: int) -> Move:
    return Move(is_real=False, hides_if_drawn=True) if len(miner.drawn) % 2 else REAL


def claims_more_after_an_audit(miner: Miner, window: int) -> Move:
    return Move(claim=4, is_real=False) if len(miner.drawn) % 2 else REAL


def works_less_after_an_audit(miner: Miner, window: int) -> Move:
    return Move(claim=1 if len(miner.drawn) % 2 else 4)


def leaves_and_returns(miner: Miner, window: int) -> Move:
    """With a pass, it gives up its seat, and applies again only in windows that are not drawn."""
    if not len(miner.drawn) % 2:
        return REAL
    return ABSENT if miner.state.seat else Move(is_real=False, hides_if_drawn=True)


def starts_fresh(miner: Miner, window: int) -> Move:
    return Move(fresh_start=True)


CHEATS: list[Plan] = [
    half_of_its_windows,
    stops_once_trusted,
    serves_fakes_never,
    serves_fakes_late,
    hides_fakes_when_drawn,
    claims_more_after_an_audit,
    works_less_after_an_audit,
    leaves_and_returns,
    starts_fresh,
]


def pay_for_compute(plan: Plan, rate: float, miners: int, windows: int, seed: int, others: int = 0) -> float:
    """Pay over what the real work would earn once audited. At last each fakes until its pass runs out."""

    def whole_life(miner: Miner, window: int) -> Move:
        return plan(miner, window) if window < windows else FAKE

    cheats = [Miner(whole_life) for _ in range(miners)]
    policy = Hardened(audit_rate=rate, seats=miners + others)
    field = Field(policy, [*cheats, *(Miner(honest) for _ in range(others))], seed).play(
        windows + round(5 / rate)
    )
    paid = sum(pay / field.slice_share[window] for miner in cheats for window, pay in miner.pay.items())
    return paid / sum(move.claim for miner in cheats for move in miner.moves.values() if move.is_real)


def spread_of_equals(miners: int, windows: int, rate: float, seed: int) -> list[float]:
    """How far each of some equal honest miners is from their mean pay, over a whole run."""
    field = Field(Hardened(audit_rate=rate), [Miner(honest) for _ in range(miners)], seed, top_g=20).play(
        windows
    )
    totals = [sum(miner.pay.values()) for miner in field.miners.values()]
    return [abs(total / fmean(totals) - 1) for total in totals]


def loss_from_varying(rate: float, miners: int, windows: int, seed: int) -> float:
    """The share of pay for its work that a miner loses by claiming 3 or 4 slices at random."""
    varying = [Miner(lambda miner, _: Move(claim=miner.random.choice([3, 4]))) for _ in range(miners)]
    field = Field(Hardened(audit_rate=rate, seats=miners), varying, seed).play(windows)
    audited = [(miner, window) for miner in varying for window in miner.pay if window >= miner.drawn[0]]
    paid = sum(miner.pay[window] / field.slice_share[window] for miner, window in audited)
    return 1 - paid / sum(miner.moves[window].claim for miner, window in audited)


def gathered_share(applicants: int, rate: float, windows: int, seed: int) -> float:
    """The share of all pay that buys gathered updates, among equal honest applicants."""
    field = Field(Hardened(audit_rate=rate), [Miner(honest) for _ in range(applicants)], seed, top_g=20).play(
        windows
    )
    paid = [
        (pay, window in miner.gathered)
        for miner in field.miners.values()
        for window, pay in miner.pay.items()
    ]
    return sum(pay for pay, is_gathered in paid if is_gathered) / sum(pay for pay, _ in paid)


def newcomers_wait(forgers: int, rate: float, newcomers: int, settled: int, seed: int) -> float:
    """The windows in which nine in ten stronger newcomers win a seat, among forgers that claim still more."""
    apart = round(0.5 / rate) + 1
    joining = [Miner(lambda *_: Move(claim=2), joins=settled + apart * number) for number in range(newcomers)]
    crowd = [Miner(lambda *_: Move(claim=4, is_real=False)) for _ in range(forgers)]
    field = Field(Hardened(audit_rate=rate), [*(Miner(honest) for _ in range(25)), *crowd, *joining], seed)
    field.play(joining[-1].joins + round(5 / rate) + 5)
    waits = [field.window if miner.seated_in is None else miner.seated_in - miner.joins for miner in joining]
    return quantiles(waits, n=10, method="inclusive")[-1]
