"""`gauntlet status`"""

from contextlib import suppress

from rich.table import Table
from rich.text import Text

from neurons.cli import options
from neurons.cli.terminal import Terminal, duration, new_table
from neurons.common.errors import UserError
from neurons.common.sanitize import sanitize
from neurons.runtime.context import NodeContext
from neurons.runtime.settings import Settings
from neurons.runtime.status import Json, read_status


@options.with_settings(options.CHAIN | options.WALLET | options.RUN)
def command(settings: Settings, as_json: options.Json = False) -> None:
    """Show the run, the window, and each miner's verdict, seat and pay. It needs no wallet or bucket."""
    with NodeContext(settings) as context:
        status = read_status(context.run, context.chain, context.finder.store)
        own = hotkey_if_unlocked(context)
    console = Terminal(as_json)
    show(console, status, own)
    console.json_result(status)


def hotkey_if_unlocked(context: NodeContext) -> str | None:
    """Our hotkey, if there is a wallet and it needs no password."""
    with suppress(UserError, OSError):
        if not context.wallet.hotkey_file.is_encrypted():
            return context.hotkey
    return None


def show(console: Terminal, status: Json, own: str | None) -> None:
    _show_run(console, status)
    _show_votes(console, status)
    for table in _validators(status, own), _miners(status, own):
        if table.row_count:
            console.print()
            console.show(table)


def _show_run(console: Terminal, status: Json) -> None:
    console.labelled("Run", f"{status['name']} ({status['run'][:16]}), policy {status['policy']}")
    if stall := status["stalled"]:
        console.labelled("Stalled", f"in window {stall['window']}: {stall['reason']}. {stall['remedy']}")
    for number, change in enumerate(status["amendments"]):
        differences = ", ".join(change["differences"]) or "nothing"
        console.labelled("" if number else "Amended", f"from window {change['window']}: {differences}")
    if training := status.get("training", {}).get("summary"):
        console.labelled("Training", training)
    console.labelled("Window", f"{status['window']}, {_phase(status)}, at block {status['block']:,}")
    loss = "" if status["loss"] is None else f", held-out loss {status['loss']:.3f}"
    if (measured := status.get("loss_step")) not in (None, status["step"]):
        loss += f" at step {measured:,}"
    console.labelled("Model", f"step {status['step']:,} of {status['steps']:,}{loss}")
    if saved := status["checkpoint"]:
        console.labelled("Checkpoint", f"step {saved['applied']:,}, {saved['model']}")


def _show_votes(console: Terminal, status: Json) -> None:
    console.labelled("Voters", ", ".join(status["voters"]))
    if status["phase"] != "finished":
        console.labelled("Quorum", _quorum(status["quorum"], status["window"]))
    age = status["weights_age_blocks"]
    console.labelled(
        "Weights", "none accepted yet" if age is None else f"last accepted {_blocks(age, status)} ago"
    )
    verdicts = "none yet"
    if (window := status["recorded_window"]) is not None:
        verdicts = f"of window {window}, by {status['recorded_by'][:8]}; "
        verdicts += f"{status['burned_share']:.0%} of its pay was burned"
    console.labelled("Verdicts", verdicts)


def _phase(status: Json) -> str:
    if status["phase"] == "finished":
        return "the schedule has ended"
    left = _blocks(status["phase_ends_in_blocks"], status)
    return f"opens in {left}" if status["phase"] == "waiting" else f"{status['phase']} phase for {left} more"


def _quorum(quorum: Json, window: int) -> str:
    if window == 0 and not quorum["met"]:
        return "no vote is due yet"
    state = "met" if quorum["met"] else "NOT met"
    return f"{state}: {quorum['share']:.0%} of the voters' weight is voting, and a step needs over half"


def _validators(status: Json, own: str | None) -> Table:
    table = new_table(
        "uid", "validator", "stake", "vote", "voting", "last weights", numbers=("uid", "stake", "vote")
    )
    for row in status["validators"]:
        age = row["weights_age_blocks"]
        table.add_row(
            str(row["uid"]),
            _name(row["hotkey"], own),
            f"{row['stake_share']:.0%}",
            f"{row['vote_share']:.0%}",
            "yes" if row["voting"] else "no",
            "never" if age is None else f"{_blocks(age, status)} ago",
        )
    return table


def _miners(status: Json, own: str | None) -> Table:
    numbers = "pay", "incentive", "immune for"
    audited = ("seat", "last audit") if any(row.get("seat") is not None for row in status["miners"]) else ()
    table = new_table("uid", "miner", *numbers, *audited, "verdict", numbers=("uid", *numbers))
    for row in status["miners"]:
        verdict = ": ".join(filter(None, (row["verdict"], row["reason"]))) or "none yet"
        table.add_row(
            str(row["uid"]),
            _name(row["hotkey"], own),
            f"{row['pay_share']:.1%}",
            f"{row['incentive']:.1%}",
            duration(row["immune_blocks"] * status["block_time_s"]) if row["immune_blocks"] else "-",
            *(_seat_and_audit(row) if audited else ()),
            Text(sanitize(verdict), {"ok": "green", None: ""}.get(row["verdict"], "red")),
        )
    return table


def _seat_and_audit(row: Json) -> tuple[str, str]:
    seat = "yes" if row["seat"] else "no"
    if (audit := row["last_audit"]) is None:
        return seat, "none yet"
    return seat, f"{'passed' if audit['passed'] else 'failed'} in {audit['window']}"


def _name(hotkey: str, own: str | None) -> str:
    return f"{hotkey[:8]} (you)" if hotkey == own else hotkey[:8]


def _blocks(count: int, status: Json) -> str:
    unit = "block" if count == 1 else "blocks"
    return f"{count:,} {unit} ({duration(count * status['block_time_s'])})"
