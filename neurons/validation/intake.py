"""One window's uploads as a validator finds them, and a verdict on every registered hotkey."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import sparseloco
from gauntlet import fast_checks
from gauntlet.evidence import Code, Entry, Verdict
from neurons.chain import Chain
from neurons.exchange import Exchange, Update
from neurons.protocol.commitments import Kind
from neurons.protocol.uploads import Header
from neurons.protocol.windows import Window
from neurons.storage.fetch import NotFound, Place

History = Mapping[str, Mapping[str, tuple[float, ...]]]  # sync values by step, oldest first, and by hotkey


class Intake:
    def __init__(
        self, exchange: Exchange, chain: Chain, window: Window, history: History, applied: int
    ) -> None:
        self.exchange, self.run, self.window, self.history = exchange, exchange.run, window, history
        self.neurons = chain.metagraph(window.open).neurons  # whoever had a uid, and so data, at the open
        self.assignment = self.run.assignment(chain, window)
        self.seal_hash, self.reveal_hash = chain.block_hash(window.seal), chain.block_hash(window.reveal)
        self.control_sample = self.assignment.control_sample(self.seal_hash)
        self.norm_bounds = self.run.terms.norm_bounds(self.run.revision, applied, exchange.max_values)
        self.headers: dict[str, Header] = {}  # of those that passed stage 1
        self.updates: dict[str, Update] = {}  # downloaded, checked and mirrored

        at_seal, at_reveal = self.run.board(chain, window.seal), self.run.board(chain, window.reveal)
        in_time, late = at_seal.of(Kind.SEAL, window.number), at_reveal.of(Kind.SEAL, window.number)
        self.seals = {hotkey: in_time[hotkey] for hotkey in self.neurons if hotkey in in_time}
        self.sealed_at = sealed_at = {h: at_reveal.blocks[h] for h in late} | {
            h: at_seal.blocks[h] for h in in_time
        }
        self.verdicts: dict[str, Verdict] = {}
        for hotkey in self.neurons:
            self.verdicts[hotkey] = fast_checks.check_seal(sealed_at.get(hotkey), window.seal)
            if hotkey not in sealed_at and hotkey in at_seal.faults:
                reason = f"its commitment is no seal: {at_seal.faults[hotkey]}"
                self.verdicts[hotkey] = Verdict.against(Code.MISSED, reason)

    def passed(self) -> list[str]:
        return [hotkey for hotkey in self.seals if self.verdicts[hotkey].ok]

    def unserved(self) -> list[str]:
        return [hotkey for hotkey in self.seals if self.verdicts[hotkey].code is Code.UNSERVED]

    def assigned_sample(self, hotkey: str) -> list[int]:
        return self.assignment.assigned_sample(
            self.neurons[hotkey].uid, self.headers[hotkey].slices, self.seal_hash
        )

    def check_headers(self) -> None:
        """Stage 1, on everyone who sealed in time."""
        self._ask(list(self.seals), lambda hotkey: self._read_header(hotkey, [self._home(hotkey)]))

    def download(self, hotkeys: Iterable[str], mirrors: Sequence[str] = ()) -> dict[str, sparseloco.Payload]:
        """The payloads of those that passed and serve a valid one. The others' verdicts say why not."""
        hotkeys = list(hotkeys)
        wanted = [hotkey for hotkey in hotkeys if self.verdicts[hotkey].ok and hotkey not in self.updates]
        self._ask(wanted, lambda hotkey: self._read_update(hotkey, [self._home(hotkey)]))
        self.search_mirrors(hotkeys, mirrors)
        return {hotkey: self.updates[hotkey].payload for hotkey in hotkeys if hotkey in self.updates}

    def search_mirrors(self, hotkeys: Iterable[str], addresses: Sequence[str]) -> None:
        """An upload on any validator's mirror is present, even if its miner would not serve it to us."""

        def search(job: tuple[str, str]) -> Place | None:
            hotkey, address = job
            place = address, self.run.keys.mirror(self.window.number, hotkey)
            try:
                self.exchange.header([place], self.seals[hotkey].digest)
            except NotFound:
                return None
            return place

        def recover(hotkey: str) -> None:
            places = [
                place for (sought, _), place in zip(jobs, found, strict=True) if place and sought == hotkey
            ]
            if places:
                verdict = self._read_header(hotkey, places)
                self.verdicts[hotkey] = self._read_update(hotkey, places) if verdict.ok else verdict

        lost = [hotkey for hotkey in hotkeys if self.verdicts[hotkey].code is Code.UNSERVED]
        jobs = [(hotkey, address) for hotkey in lost for address in addresses]
        found = self.exchange.store.map(search, jobs)
        self.exchange.store.map(recover, lost)

    def entries(self, slopes: Mapping[str, float]) -> tuple[Entry, ...]:
        return tuple(
            Entry(
                hotkey=hotkey,
                uid=neuron.uid,
                registered_at=neuron.registered_at,
                incentive=neuron.incentive,
                verdict=self.verdicts[hotkey],
                sealed=self.seals[hotkey].digest if hotkey in self.seals else None,
                sealed_at=self.sealed_at.get(hotkey),
                slices=self.headers[hotkey].slices if hotkey in self.headers else 0,
                size=self.headers[hotkey].size if hotkey in self.headers else 0,
                slope=slopes.get(hotkey),
            )
            for hotkey, neuron in self.neurons.items()
        )

    def _ask(self, hotkeys: list[str], read: Callable[[str], Verdict]) -> None:
        """A miner is blamed only when it fails twice, and our own reads work after each failure."""
        for _ in range(2):
            self.verdicts |= zip(hotkeys, self.exchange.store.map(read, hotkeys), strict=True)
            hotkeys = [hotkey for hotkey in hotkeys if self.verdicts[hotkey].code is Code.UNSERVED]
            if not hotkeys:
                return
            self.exchange.require_reads_work()

    def _home(self, hotkey: str) -> Place:
        return self.seals[hotkey].address, self.run.keys.upload(self.window.number)

    def _read_header(self, hotkey: str, places: Sequence[Place]) -> Verdict:
        try:
            header = self.exchange.header(places, self.seals[hotkey].digest).doc
        except NotFound as error:
            return Verdict.against(Code.UNSERVED, str(error))
        manifest = self.run.manifest
        expected = fast_checks.Expected(
            run=self.run.id,
            window=self.window.number,
            hotkey=hotkey,
            max_slices=manifest.data.max_slices,
            max_size=self.exchange.max_payload_bytes,
            max_lag=manifest.policy.max_lag,
            history=[
                (step, sync[hotkey]) for step, sync in reversed(list(self.history.items())) if hotkey in sync
            ],
        )
        verdict = fast_checks.check_claim(header, expected)
        if verdict.ok:
            self.headers[hotkey] = header
        return verdict

    def _read_update(self, hotkey: str, places: Sequence[Place]) -> Verdict:
        try:
            update = self.exchange.update(places, self.seals[hotkey].digest)
        except NotFound as error:
            return Verdict.against(Code.UNSERVED, str(error))
        except sparseloco.PayloadError as error:
            return Verdict.against(Code.MALFORMED, f"bad payload: {error}")
        verdict = fast_checks.check_norm(update.payload.norm, *self.norm_bounds)
        if verdict.ok and (ratio := self.run.manifest.policy.tensor_ratio):
            verdict = fast_checks.check_shape(update.payload.magnitudes, ratio)
        if verdict.ok:
            self.exchange.mirror(update)  # outside the `try`: a failure to write is ours
            self.updates[hotkey] = update
        return verdict
