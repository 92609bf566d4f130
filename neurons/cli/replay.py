"""`gauntlet replay`"""

import json
from pathlib import Path

from rich.console import Console

from neurons.audit.replay import Replay, find, replay
from neurons.cli import terminal


def command(root: Path, as_json: bool) -> int:
    console = terminal.console(as_json)
    results = [replay(folder) for folder in find(root)]
    for result in results:
        _show(console, result)
    failed = [result for result in results if result.mismatch]
    if as_json:
        # The top level speaks for the first that fails, or else for the one with the most windows.
        main = failed[0] if failed else max(results, key=lambda result: result.accounts.windows)
        print(json.dumps({**_summary(main), "others": [_summary(r) for r in results if r is not main]}))
    return 1 if failed else 0


def _show(console: Console, result: Replay) -> None:
    console.print(f"Records in {terminal.plain(str(result.folder))}", soft_wrap=True)
    if ledger := result.ledger:
        policy = ledger.terms.revisions[0].policy
        console.print(
            f"Signed by {ledger.validator}, under policy {policy.name} v{policy.version}", soft_wrap=True
        )
        for change in ledger.terms.changes:
            name = f"{change.policy.name} v{change.policy.version}"
            console.print(f"Amended from window {change.window}: policy {name}, burn {change.burn:.0%}")
    if result.outdated:
        console.print(
            f"It kept to older terms than the owner's in {len(result.outdated)} windows, "
            f"from window {result.outdated[0]}",
            style="yellow",
        )
    if result.mismatch:
        message = f"Mismatch: {terminal.plain(str(result.mismatch))}"
        terminal.console(as_json=True).print(message, style="bold red", soft_wrap=True)
        return
    console.print()
    console.print(terminal.pay_table(result.accounts))
    console.print(
        f"\nWindows replayed: {result.accounts.windows}. Every weight matches exactly.", style="green"
    )


def _summary(result: Replay) -> dict[str, object]:
    accounts, mismatch = result.accounts, result.mismatch
    return {
        "windows": accounts.windows,
        "matches": mismatch is None,
        "mismatch": mismatch and {"window": mismatch.window, "message": str(mismatch)},
        "folder": str(result.folder),
        "run": result.ledger and result.ledger.run,
        "validator": result.ledger and result.ledger.validator,
        "outdated_windows": result.outdated,
        "burned_share": accounts.share(accounts.burned),
        "miners": [accounts.summary(miner) for miner in accounts.miners()],
    }
