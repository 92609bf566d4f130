"""The results of audits that a majority of the voters has recorded, for a validator that lacks its own."""

from collections import defaultdict
from contextlib import suppress

from gauntlet.evidence import Audit, Outcome
from neurons.consensus.history import HistoryReader
from neurons.consensus.tally import Ballot
from neurons.protocol.certificates import is_majority
from neurons.protocol.records import Record
from neurons.records.reader import RecordReader
from neurons.storage import StoreError


class VotersResults:
    def __init__(self, history: HistoryReader, own_hotkey: str) -> None:
        self.history = history
        self.own_hotkey = own_hotkey
        self._results: dict[tuple[str, int], tuple[Audit, ...]] = {}  # by a record's voter and window

    def agreed(self, ballot: Ballot, windows: range) -> dict[tuple[str, int], Audit]:
        """From these windows' records, by the audited hotkey and window."""
        addresses = {h: a for h, a in ballot.addresses.items() if h in ballot.voters and h != self.own_hotkey}
        if not is_majority(addresses, ballot.voters):
            return {}
        wanted = [(voter, window) for voter in addresses for window in windows]
        unread = [key for key in wanted if key not in self._results]
        found = self.history.store.map(lambda key: self._read(*key, addresses[key[0]]), unread)
        self._results |= {
            key: results for key, results in zip(unread, found, strict=True) if results is not None
        }
        self._results = {key: self._results[key] for key in wanted if key in self._results}

        backers = defaultdict[tuple[str, int, Outcome, float], set[str]](set)
        agreed = {}
        for (voter, _), results in self._results.items():
            for result in results:
                voters = backers[result.hotkey, result.window, result.outcome, result.work]
                voters.add(voter)
                if result.outcome is not Outcome.EXCUSED and is_majority(voters, ballot.voters):
                    agreed[result.hotkey, result.window] = result.model_copy(update={"from_voters": True})
        return agreed

    def _read(self, voter: str, window: int, address: str) -> tuple[Audit, ...] | None:
        run = self.history.run.id
        with suppress(StoreError):
            signed = RecordReader(self.history.store, address, run, self.history.timeout_s).peek(
                Record, window
            )
            if signed and (signed.doc.run, signed.doc.validator, signed.doc.window) == (run, voter, window):
                audits = signed.doc.evidence.audits
                return audits.results if audits else ()
        return None
