"""One window's uploads as a validator finds them, and a verdict on every registered hotkey."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress

import sparseloco
from gauntlet import fast_checks
from gauntlet.evidence import Code, Entry, Verdict
from neurons.chain import Chain
from neurons.common.errors import Outage
from neurons.common.stopwatch import Stopwatch
from neurons.consensus.peers import PeerClient, Update
from neurons.protocol.commitments import Kind
from neurons.protocol.uploads import Header
from neurons.protocol.windows import Window
from neurons.storage import Item, Result
from neurons.storage.fetch import NotFound, Place
from neurons.validation import read_failures

History = Mapping[str, Mapping[str, tuple[float, ...]]]  # sync values by step, oldest first, and by hotkey

RETRY_BLOCKS = 2  # before the vote; a miner whose bucket hangs gets its other tries after it
SIDE_BY_SIDE = 256
MIRRORS_TRIED = 2  # for one update, of those that have its header


class Submissions:
    def __init__(
        self, peer_client: PeerClient, chain: Chain, window: Window, history: History, applied: int
    ) -> None:
        self.peer_client, self.run, self.window, self.history = peer_client, peer_client.run, window, history
        self.neurons = chain.metagraph(window.open).neurons  # whoever had a uid, and so data, at the open
        self.assignment = self.run.assignment(chain, window, applied)
        self.commit_hash, self.reveal_hash = chain.block_hash(window.commit), chain.block_hash(window.reveal)
        self.random_sample = self.assignment.random_sample(self.commit_hash)
        self.norm_bounds = self.run.manifests.norm_bounds(self.run.revision, applied, peer_client.max_values)
        self.drift_bound = self.run.manifests.drift_bound(self.run.revision, applied)
        self.headers: dict[str, Header] = {}  # of those that passed stage 1
        self.updates: dict[str, Update] = {}  # downloaded, checked and mirrored
        self.stopwatch = Stopwatch()
        self.chain, self._cases = (
            chain,
            defaultdict[str, read_failures.ReadFailures](read_failures.ReadFailures),
        )
        # One that begins at this block or later could time out after the others have looked for our proposal.
        download_blocks = math.ceil(peer_client.payload_timeout_s / peer_client.block_time_s)
        self.last_download = window.propose - max(download_blocks - 1, 1)

        at_commit, at_reveal = (
            self.run.commitments(chain, window.commit),
            self.run.commitments(chain, window.reveal),
        )
        in_time, late = at_commit.of(Kind.UPDATE, window.number), at_reveal.of(Kind.UPDATE, window.number)
        self.commitments = {hotkey: in_time[hotkey] for hotkey in self.neurons if hotkey in in_time}
        self.committed_at = committed_at = {h: at_reveal.blocks[h] for h in late} | {
            h: at_commit.blocks[h] for h in in_time
        }
        self.verdicts: dict[str, Verdict] = {}
        for hotkey in self.neurons:
            self.verdicts[hotkey] = fast_checks.check_commitment(committed_at.get(hotkey), window.commit)
            if hotkey not in committed_at and hotkey in at_commit.faults:
                reason = f"its commitment is no seal: {at_commit.faults[hotkey]}"
                self.verdicts[hotkey] = Verdict.against(Code.MISSED, reason)

    def passed(self) -> list[str]:
        return [hotkey for hotkey in self.commitments if self.verdicts[hotkey].ok]

    def unserved(self) -> list[str]:
        return [hotkey for hotkey in self.commitments if self.verdicts[hotkey].code is Code.UNSERVED]

    @property
    def shaky(self) -> bool:
        """Whether our own link failed too, when a miner that is still unserved did."""
        return any(self._cases[hotkey].shaky for hotkey in self.unserved())

    def assigned_sample(self, hotkey: str) -> list[int]:
        return self.assignment.assigned_sample(
            self.neurons[hotkey].uid, self.headers[hotkey].slices, self.commit_hash
        )

    def check_headers(self) -> None:
        """Stage 1, on everyone who sealed in time."""
        self._ask(list(self.commitments), self.chain.head() + RETRY_BLOCKS, read_failures.LEAST_TRIES)

    def download(
        self, hotkeys: Iterable[str], mirrors: Sequence[str] = (), until: int | None = None
    ) -> dict[str, sparseloco.Payload]:
        """The payloads of those that passed and serve a valid one. The others' verdicts say why not.

        With `until`, it has up to that block to settle all who have failed so far.
        """
        hotkeys = list(hotkeys)
        wanted = [hotkey for hotkey in hotkeys if self.verdicts[hotkey].ok and hotkey not in self.updates]
        if until is None:
            self._ask(wanted, min(self.chain.head() + RETRY_BLOCKS, self.last_download), 1)
        else:
            wanted += [hotkey for hotkey in self._open_cases() if hotkey in self.headers]
            self._ask(wanted, until, read_failures.LEAST_TRIES)
        self.search_mirrors([*hotkeys, *wanted], mirrors, until)
        return {hotkey: self.updates[hotkey].payload for hotkey in hotkeys if hotkey in self.updates}

    def settle_headers(self, until: int) -> None:
        """More tries for those whose headers stage 1 had no time to be sure about."""
        self._ask([h for h in self._open_cases() if h not in self.headers], until, read_failures.LEAST_TRIES)

    def require_certainty(self) -> None:
        if doubtful := [hotkey for hotkey in self.unserved() if not self._cases[hotkey].likely]:
            raise Outage(f"our link is too shaky to blame {doubtful[0]}, so we give no verdicts")

    def search_mirrors(
        self, hotkeys: Iterable[str], addresses: Sequence[str], until: int | None = None
    ) -> None:
        """An upload on any validator's mirror is present, even if its miner would not serve it to us."""

        def offers(job: tuple[str, str]) -> bool:
            hotkey, address = job
            try:
                self.peer_client.header([self._mirror(hotkey, address)], self.commitments[hotkey].digest)
            except NotFound:
                return False
            return True

        lost = [hotkey for hotkey in dict.fromkeys(hotkeys) if self.verdicts[hotkey].code is Code.UNSERVED]
        jobs = [(hotkey, address) for address in addresses for hotkey in lost]
        holders: dict[str, list[str]] = {hotkey: [] for hotkey in lost}
        # Any stake can name a bucket that hangs. The largest come first, and the rest while there is time.
        for first in range(0, len(jobs), SIDE_BY_SIDE):
            if first and until is not None and self.chain.head() >= until:
                break
            batch = jobs[first : first + SIDE_BY_SIDE]
            for hotkey, address in compress(batch, self.side_by_side(offers, batch)):
                holders[hotkey].append(address)
        self.side_by_side(lambda h: self.recover(h, holders[h][:MIRRORS_TRIED]), lost)

    def recover(self, hotkey: str, mirrors: Sequence[str], timeout_s: float = math.inf) -> None:
        """Take its update from a mirror. That a mirror fails says nothing against the miner."""
        if hotkey in self.updates or self.verdicts[hotkey].code not in (Code.OK, Code.UNSERVED):
            return
        places = [self._mirror(hotkey, address) for address in mirrors]
        try:
            update = self.peer_client.update(places, self.commitments[hotkey].digest, timeout_s)
        except (NotFound, sparseloco.PayloadError):
            return
        verdict = self._check_header(hotkey, update.upload.header.doc)
        self.verdicts[hotkey] = self._check_update(hotkey, update) if verdict.ok else verdict

    def side_by_side(self, read: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Each upload is decoded and mirrored as it arrives, while the others still download."""
        with self.stopwatch("download"):
            return self.peer_client.store.map(read, items)

    def entries(self, slopes: Mapping[str, float]) -> tuple[Entry, ...]:
        return tuple(
            Entry(
                hotkey=hotkey,
                uid=neuron.uid,
                registered_at=neuron.registered_at,
                incentive=neuron.incentive,
                verdict=self.verdicts[hotkey],
                committed=self.commitments[hotkey].digest if hotkey in self.commitments else None,
                committed_at=self.committed_at.get(hotkey),
                slices=self.headers[hotkey].slices if hotkey in self.headers else 0,
                size=self.headers[hotkey].size if hotkey in self.headers else 0,
                slope=slopes.get(hotkey),
            )
            for hotkey, neuron in self.neurons.items()
        )

    def _open_cases(self) -> list[str]:
        return [hotkey for hotkey in self.unserved() if not self._cases[hotkey].proved]

    def _ask(self, hotkeys: list[str], until: int, least_tries: int) -> None:
        """Read what each one owes next. A failure is tried again until it is surely theirs, or `until`."""
        for _ in range(read_failures.MOST_TRIES):
            self.verdicts |= zip(hotkeys, self.side_by_side(self._read, hotkeys), strict=True)
            failed = [hotkey for hotkey in hotkeys if self.verdicts[hotkey].code is Code.UNSERVED]
            for hotkey in set(hotkeys).difference(failed):
                self._cases.pop(hotkey, None)
            if not failed:
                return
            losses, late = (
                self.peer_client.require_reads_work(read_failures.CANARY_READS),
                self.chain.head() >= until,
            )
            hotkeys = []
            for hotkey in failed:
                (case := self._cases[hotkey]).failed(losses)
                if not (case.proved or (late and case.tries >= least_tries)):
                    hotkeys.append(hotkey)

    def _mirror(self, hotkey: str, address: str) -> Place:
        return address, self.run.paths.mirror(self.window.number, hotkey)

    def _read(self, hotkey: str) -> Verdict:
        """From the miner's own bucket: its header or, once that has passed, its update."""
        commit = self.commitments[hotkey]
        home = [(commit.address, self.run.paths.upload(self.window.number))]
        try:
            if hotkey not in self.headers:
                return self._check_header(hotkey, self.peer_client.header(home, commit.digest).doc)
            update = self.peer_client.update(home, commit.digest)
        except NotFound as error:
            return Verdict.against(Code.UNSERVED, str(error))
        except sparseloco.PayloadError as error:
            return Verdict.against(Code.MALFORMED, f"bad payload: {error}")
        return self._check_update(hotkey, update)

    def _check_header(self, hotkey: str, header: Header) -> Verdict:
        manifest = self.run.manifest
        expected = fast_checks.Expected(
            run=self.run.id,
            window=self.window.number,
            hotkey=hotkey,
            max_slices=manifest.data.max_slices,
            max_size=self.peer_client.max_payload_bytes,
            max_lag=manifest.policy.max_lag,
            history=[
                (step, sync[hotkey]) for step, sync in reversed(list(self.history.items())) if hotkey in sync
            ],
        )
        verdict = fast_checks.check_claim(header, expected)
        if verdict.ok:
            self.headers[hotkey] = header
        return verdict

    def _check_update(self, hotkey: str, update: Update) -> Verdict:
        verdict = fast_checks.check_norm(update.payload.norm, *self.norm_bounds)
        if verdict.ok and (ratio := self.run.manifest.policy.tensor_ratio):
            verdict = fast_checks.check_shape(update.payload.magnitudes, ratio, self.drift_bound)
        if verdict.ok:
            self.peer_client.mirror(update)  # a failure to write is ours, and raises
            self.updates[hotkey] = update
        return verdict
