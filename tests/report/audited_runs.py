"""Runs of the real nodes under the default rule. Their owner burns a tenth of the pay."""

from dataclasses import dataclass
from pathlib import Path

import torch
from loguru import logger

from gauntlet.evidence import Outcome
from gauntlet.policies.hardened import Hardened
from neurons.arena.player import Player
from neurons.protocol.documents import read_signed, sign
from neurons.protocol.records import Link, Tip
from tests.nodes.harness import ToyNet
from tests.report import runs


@dataclass
class Played:
    folder: Path  # of the validator's records
    hotkeys: dict[str, str]  # by name
    events: list[tuple[str, str, str]]  # each one's node, name and message

    def logged(self, node, event):
        return [message for *key, message in self.events if key == [node, event]]


class Forger(Player):
    """It logs its verdicts, as the stock miner does."""

    def train(self, window):
        return self.pack({name: torch.randn_like(p) / 500 for name, p in self.global_model.params.items()})

    def run_window(self, window):
        yield from super().run_window(window)
        yield from self.log_last_verdict(window)


class Silent(Player):
    def serves_audit(self, drawn_window, window):
        return drawn_window not in (1, 2)  # The two share a state.


def crowded(folder):
    """Stock miners a and b hold both seats before c comes. The windows are 0 to 13."""
    net = ToyNet(folder, "ab", policy=Hardened(sample=6, seats=2), gathered=2).finish(9)
    net.add("c")
    return _finished(net, 13)


def troubled(folder):
    """A stock miner, a forger and one that does not serve two audits. The windows are 0 to 6."""
    net = ToyNet(folder, "a")
    net.add("forger", Forger)
    net.add("silent", Silent)
    played = _finished(net, 6)
    _give_hostile_reasons(played.folder, net.key("v"))
    return played


def _finished(net, window):
    events = []

    def keep(line):
        extra = line.record["extra"]
        events.append((extra.get("node"), extra.get("event"), line.record["message"]))

    handler = logger.add(keep, level="INFO")
    try:
        net.finish(window)
    finally:
        logger.remove(handler)
    hotkeys = {name: net.hotkey(name) for name in net.nodes}
    return Played(net.path("v", net.run.paths.tip).parent, hotkeys, events)


def _give_hostile_reasons(folder, key):
    link = None
    for record in runs.records(folder):
        audits = record.evidence.audits
        results = tuple(
            result.model_copy(update={"reason": runs.HOSTILE}) if result.outcome is Outcome.FAILED else result
            for result in audits.results
        )
        evidence = record.evidence.model_copy(
            update={"audits": audits.model_copy(update={"results": results})}
        )
        signed = sign(record.model_copy(update={"evidence": evidence, "previous": link}), key)
        runs.record_file(folder, record.window).write_bytes(signed.data)
        link = Link(window=record.window, digest=signed.digest)
    tip = read_signed(Tip, (folder / "tip.json").read_bytes()).doc
    (folder / "tip.json").write_bytes(sign(tip.model_copy(update={"last": link}), key).data)
