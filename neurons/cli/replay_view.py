"""What `gauntlet replay` shows a person."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.table import Table

from neurons.cli import terminal
from neurons.cli.terminal import say, warn
from neurons.protocol.amendments import describe_voters
from neurons.replay.accounts import Accounts
from neurons.replay.recompute.options import Recomputed
from neurons.replay.replay import Replay
from neurons.replay.rules import title
from neurons.replay.variants import Variant

RULES_A_TABLE = 6  # as many as fit 80 columns


def show(console: Console, result: Replay) -> None:
    _heading(console, result)
    if result.mismatch:
        warn(f"Mismatch: {result.mismatch}", "bold red")
        return
    console.print()
    if not result.variants:
        terminal.show(console, pay_table(result.accounts))
    elif result.summed:
        _what_if(console, result)
    console.print(f"\nWindows replayed: {result.windows}. Every weight matches exactly.", style="green")
    if result.summed and len(result.summed) < result.windows:
        say(console, f"The pay is that of {result.summed}.")
    if result.recomputed:
        _recomputed(console, result.recomputed)


@contextmanager
def progress() -> Iterator[Callable[[int], None]]:
    """A line on a terminal that names the window, and is gone afterwards."""
    console = terminal.console(as_json=True)
    if not console.is_terminal:
        yield lambda window: None
        return
    with console.status("Replaying") as status:
        yield lambda window: status.update(f"Replaying: window {window}")


def pay_table(accounts: Accounts, strategies: Mapping[str, str] | None = None) -> Table:
    named = ["strategy"] if strategies else []
    pay = terminal.table(
        "uid", "hotkey", *named, "pay", "gathered", "why", numbers=("uid", "pay", "gathered")
    )
    for miner in [accounts[hotkey] for hotkey in strategies] if strategies else accounts.miners():
        strategy = [strategies[miner.hotkey]] if strategies else []
        share, gathered = f"{accounts.share(miner.paid):.1%}", f"{miner.gathered}/{accounts.windows}"
        pay.add_row(str(miner.uid), miner.hotkey[:8], *strategy, share, gathered, miner.why())
    if accounts.burned:
        blank = [""] * len(named)
        pay.add_row(
            "", "burned", *blank, f"{accounts.share(accounts.burned):.1%}", "", "pay that nobody earned"
        )
    return pay


def _heading(console: Console, result: Replay) -> None:
    say(console, f"Records in {result.folder}")
    if verifier := result.verifier:
        say(
            console,
            f"Signed by {verifier.validator}, under policy {title(verifier.manifests.revisions[0].policy)}",
        )
        if verifier.origin:
            say(console, f"It began from {verifier.origin.describe()}, which are taken on trust")
        for change in verifier.manifests.effective:
            terms = f"policy {title(change.policy)}, burn {change.burn:.0%}"
            if change.voters and change.voters != verifier.manifests.voters(change.window - 1):
                terms += f", voters {describe_voters(change.voters)}"
            if change.back_to:
                terms += f", back to step {change.back_to.applied}"
            say(console, f"Amended from window {change.window}: {terms}")
    if outdated := result.outdated:
        text = (
            f"It kept to older terms than the owner's in {len(outdated)} windows, from window {outdated[0]}"
        )
        say(console, text, style="yellow")


def _what_if(console: Console, result: Replay) -> None:
    variants = result.variants
    if len(variants) == 1:
        say(console, f"Pay as recorded, and under {variants[0].rule.label}:")
        terminal.show(console, _before_and_after(result.accounts, variants[0].accounts))
        console.print()
    else:
        numbered = list(enumerate(variants, 1))
        for start in range(0, len(numbered), RULES_A_TABLE):
            some = numbered[start : start + RULES_A_TABLE]
            for number, variant in some:
                say(console, f"#{number}: {variant.rule.label}")
            terminal.show(console, _side_by_side(result.accounts, some))
            console.print()
    for note in dict.fromkeys(_notes(variants)):
        say(console, note)


def _notes(variants: Sequence[Variant]) -> Iterator[str]:
    yield "The gather sets stay as recorded, and with them the model and the verdicts; only the pay changes."
    for variant in variants:
        yield from variant.notes
        if variant.stood_in:
            yield (
                f"Not measured for the other rule, and so not summed: {variant.stood_in}. "
                "There the standings follow the recorded probe."
            )


def _shares(books: Sequence[Accounts]) -> Iterator[tuple[str, str | None, list[float]]]:
    """A uid, a hotkey and its share in each book; last, with no hotkey, what is burned."""
    for miner in books[0].miners():
        yield str(miner.uid), miner.hotkey, [book.share(book[miner.hotkey].paid) for book in books]
    if any(book.burned for book in books):
        yield "", None, [book.share(book.burned) for book in books]


def _before_and_after(before: Accounts, after: Accounts) -> Table:
    numbers = "before", "after", "change"
    table = terminal.table("uid", "hotkey", *numbers, "why", numbers=("uid", *numbers))
    for uid, hotkey, (old, new) in _shares([before, after]):
        name, why = (hotkey[:8], after[hotkey].why()) if hotkey else ("burned", "")
        table.add_row(uid, name, f"{old:.2%}", f"{new:.2%}", f"{new - old:+z.2%}", why)
    return table


def _side_by_side(before: Accounts, variants: Sequence[tuple[int, Variant]]) -> Table:
    numbers = "before", *(f"#{number}" for number, _ in variants)
    table = terminal.table("uid", "hotkey", *numbers, numbers=("uid", *numbers))
    for uid, hotkey, shares in _shares([before, *(variant.accounts for _, variant in variants)]):
        table.add_row(uid, hotkey[:8] if hotkey else "burned", *(f"{share:.2%}" for share in shares))
    return table


def _recomputed(console: Console, found: Recomputed) -> None:
    if found.done:
        agreement = (
            f"the largest difference is {found.largest_difference:.1g}, of {found.tolerance:g} allowed"
        )
        say(console, f"Recomputed {found.done}. Every measurement holds: {agreement}.", style="green")
    if found.gone:
        say(console, f"Not recomputed, because the data is gone: {found.gone}.", style="yellow")
        say(console, f"The first lacks this: {found.first_gone}.")
        say(console, "A validator started with --archive keeps it all. --data-from names another copy.")
    if found.cut_short:
        say(
            console,
            f"It scored only the first of the drawn miners in {found.cut_short}, as a slow one does.",
            style="yellow",
        )
    if found.other_norm:
        text = f"In {found.other_norm} it probed at the norm of neither its own gather set nor the winner's"
        say(console, f"{text}, as one does that votes for a step that loses.", style="yellow")
