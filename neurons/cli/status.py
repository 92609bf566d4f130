"""`gauntlet status`"""

import json
from contextlib import suppress

from rich.console import Console
from rich.text import Text

from neurons.cli import options, terminal
from neurons.common.errors import UserError
from neurons.common.sanitize import sanitize
from neurons.runtime.context import NodeContext
from neurons.runtime.settings import Settings
from neurons.runtime.status import Json, look


@options.with_settings(options.CHAIN | options.WALLET | options.RUN)
def command(settings: Settings, as_json: options.Json = False) -> None:
    """Show the run, the window, and each miner's last verdict and pay. It needs no wallet or bucket."""
    with NodeContext(settings) as context:
        status = look(context.run, context.chain, context.finder.store)
        own = hotkey_if_unlocked(context)
    show(terminal.console(as_json), status, own)
    if as_json:
        print(json.dumps(status))


def hotkey_if_unlocked(context: NodeContext) -> str | None:
    """Our hotkey, if there is a wallet and it needs no password."""
    with suppress(UserError, OSError):
        if not context.wallet.hotkey_file.is_encrypted():
            return context.hotkey
    return None


def _quorum(quorum: Json, window: int) -> str:
    if window == 0 and not quorum["met"]:
        return "no vote is due yet"
    state = "met" if quorum["met"] else "NOT met"
    return f"{state}: {quorum['share']:.0%} of the voters' weight is voting, and a step needs over half"


def show(console: Console, status: Json, own: str | None) -> None:
    def blocks(count: int) -> str:
        return f"{count:,} block{'s' * (count != 1)} ({terminal.duration(count * status['block_time_s'])})"

    phase, left, age = (status[key] for key in ("phase", "phase_ends_in_blocks", "weights_age_blocks"))
    if phase == "finished":
        when = "the schedule has ended"
    else:
        when = f"opens in {blocks(left)}" if phase == "waiting" else f"{phase} phase for {blocks(left)} more"
    loss = "" if status["loss"] is None else f", held-out loss {status['loss']:.3f}"
    if (measured := status.get("loss_step")) not in (None, status["step"]):
        loss += f" at step {measured:,}"
    stall = status["stalled"]
    saved, recorded = status["checkpoint"], status["recorded_window"]
    lines = {
        "Run": f"{status['name']} ({status['run'][:16]}), policy {status['policy']}",
        "Stalled": stall and sanitize(f"in window {stall['window']}: {stall['reason']}. {stall['remedy']}"),
        "Amended": f"\n{'':11}".join(
            f"from window {change['window']}: {', '.join(change['differences']) or 'nothing'}"
            for change in status["amendments"]
        ),
        "Training": status.get("training", {}).get("summary"),
        "Window": f"{status['window']}, {when}, at block {status['block']:,}",
        "Model": f"step {status['step']:,} of {status['steps']:,}{loss}",
        "Checkpoint": saved and f"step {saved['applied']:,}, {saved['model']}",
        "Voters": sanitize(", ".join(status["voters"])),
        "Quorum": phase != "finished" and _quorum(status["quorum"], status["window"]),
        "Weights": "none accepted yet" if age is None else f"last accepted {blocks(age)} ago",
        "Verdicts": "none yet"
        if recorded is None
        else f"of window {recorded}, by {status['recorded_by'][:8]}; "
        f"{status['burned_share']:.0%} of its pay was burned",
    }
    for label, text in lines.items():
        if text:
            console.print(f"{label:<11}{text}", soft_wrap=True)

    def name(row: Json) -> str:
        return f"{row['hotkey'][:8]}{' (you)' * (row['hotkey'] == own)}"

    validators = terminal.table(
        "uid", "validator", "stake", "vote", "voting", "last weights", numbers=("uid", "stake", "vote")
    )
    for row in status["validators"]:
        weights = "never" if row["weights_age_blocks"] is None else f"{blocks(row['weights_age_blocks'])} ago"
        voting = "yes" if row["voting"] else "no"
        shares = f"{row['stake_share']:.0%}", f"{row['vote_share']:.0%}"
        validators.add_row(str(row["uid"]), name(row), *shares, voting, weights)
    columns = "uid", "miner", "pay", "incentive", "immune for", "verdict"
    miners = terminal.table(*columns, numbers=("uid", "pay", "incentive", "immune for"))
    for row in status["miners"]:
        verdict = ": ".join(filter(None, (row["verdict"], row["reason"]))) or "none yet"
        miners.add_row(
            str(row["uid"]),
            name(row),
            f"{row['pay_share']:.1%}",
            f"{row['incentive']:.1%}",
            terminal.duration(row["immune_blocks"] * status["block_time_s"]) if row["immune_blocks"] else "-",
            Text(sanitize(verdict), {"ok": "green", None: ""}.get(row["verdict"], "red")),
        )
    for table in validators, miners:
        if table.row_count:
            console.print()
            terminal.show(console, table)
