"""Work in some windows only, timed around the audits. These need an `audit_rate` under 1."""

from functools import cached_property

from gauntlet.audit import AuditRules
from neurons.arena.player import Player
from neurons.node.waits import BlockWaits
from neurons.protocol.uploads import Upload
from neurons.protocol.windows import Window


class Evader(Player):
    """In a window in which it idles, it claims every step, and sends what its error feedback holds."""

    @cached_property
    def worked(self) -> dict[int, bool]:
        """Whether it did all that it claimed, for each of its windows so far."""
        return {}

    def works(self, window: Window) -> bool:
        raise NotImplementedError

    def train(self, window: Window) -> bytes | None:
        self.worked[window.number] = not self.worked or self.works(window)
        return super().train(window) if self.worked[window.number] else self.cheat(window)

    def cheat(self, window: Window) -> bytes | None:
        return self.trainer.compress(self.delta([]), self.manifest.outer.k)

    def was_drawn(self, number: int) -> bool:
        """That window's reveal block must have been made."""
        policy, reveal = self.manifest.policy, self.run.manifests.window(number).reveal
        return isinstance(policy, AuditRules) and policy.is_drawn(self.hotkey, self.chain.block_hash(reveal))

    def last_pass(self) -> int | None:
        """Its last drawn window, if it worked in that."""
        last = next(filter(self.was_drawn, reversed(self.worked)), None)
        return last if last is not None and self.worked[last] else None


class Opportunist(Evader, name="opportunist"):
    """Idles in the window right after each audit that it will pass."""

    def works(self, window: Window) -> bool:
        return self.last_pass() != window.number - 1


class Coaster(Evader, name="coaster"):
    """Works until it is drawn, and then idles until it is drawn again."""

    def works(self, window: Window) -> bool:
        return self.last_pass() is None


class Raiser(Coaster, name="raiser"):
    """Always trains on one slice, and claims two from each audit that it will pass until the next."""

    claims = 2

    def train(self, window: Window) -> bytes | None:
        self.slices = 1
        return super().train(window)

    def cheat(self, window: Window) -> bytes | None:
        payload = Player.train(self, window)
        self.slices = self.claims
        return payload


class Deserter(Evader, name="deserter"):
    """Works until it is drawn and then never again, and registers anew every six windows."""

    lifetime = 6

    def works(self, window: Window) -> bool:
        return not any(map(self.was_drawn, self.worked))


class LateServer(Evader, name="late_server"):
    """Serves each audit at its deadline, and idles while one that it will pass is open."""

    @property
    def delay(self) -> int:
        policy = self.manifest.policy
        return policy.audit_windows if isinstance(policy, AuditRules) else 0

    def works(self, window: Window) -> bool:
        last = self.last_pass()
        return last is None or window.number > last + self.delay

    def serves_audit(self, drawn_window: int, window: Window) -> bool:
        return window.number >= drawn_window + self.delay


class Hider(Evader, name="hider"):
    """Works in every other window, and serves the audits of those alone."""

    def works(self, window: Window) -> bool:
        return window.number % 2 == 0

    def serves_audit(self, drawn_window: int, window: Window) -> bool:
        return self.worked.get(drawn_window, False)


class Withholder(Hider, name="withholder"):
    """The same, and takes back the upload of an idle window as soon as it sees that it is drawn."""

    def reveal(self, window: Window, upload: Upload) -> BlockWaits:
        yield from super().reveal(window, upload)
        yield window.reveal - 1  # The reveal block is made by then, and validators wait until it is final.
        if not self.worked[window.number] and self.was_drawn(window.number):
            self.store.delete([self.run.paths.upload(window.number)])
