"""Who trains on what in a window: one permutation of the data, sliced by uid, so that no two miners share."""

from dataclasses import dataclass

from gauntlet import draws
from neurons.protocol.manifest import Manifest


@dataclass(frozen=True)
class Assignment:
    manifest: Manifest
    seed: str  # the hash of the previous window's commit block; for window 0, the run's id
    applied: int  # the outer steps before this window, which say which data is in use

    def sequences(self, uid: int, slices: int) -> list[int]:
        return self._at(self._places(uid, slices))

    def batches(self, uid: int, slices: int) -> list[list[int]]:
        """The sequences of each inner step."""
        sequences, size = self.sequences(uid, slices), self.manifest.inner.batch * slices
        return [sequences[first : first + size] for first in range(0, len(sequences), size)]

    def assigned_sample(self, uid: int, slices: int, commit_hash: str) -> list[int]:
        places = self._places(uid, slices)
        return self._at(draws.sample(places, self.manifest.policy.sample, commit_hash, f"assigned/{uid}"))

    def random_sample(self, commit_hash: str) -> list[int]:
        """From the part of the permutation that no uid has."""
        return self._at(draws.sample(self.unassigned, self.manifest.policy.sample, commit_hash, "control"))

    @property
    def unassigned(self) -> range:
        data = self.manifest.data
        return range(data.uids * self._stride, len(data.pool(self.applied)))

    @property
    def _stride(self) -> int:
        return self.manifest.data.max_slices * self.manifest.inner.slice_sequences

    def _places(self, uid: int, slices: int) -> range:
        # If the subnet outgrows the manifest, the extra uids share data rather than have none.
        first = uid % self.manifest.data.uids * self._stride
        return range(first, first + slices * self.manifest.inner.slice_sequences)

    def _at(self, places: range | list[int]) -> list[int]:
        pool = self.manifest.data.pool(self.applied)
        return [pool[place] for place in draws.permuted(places, len(pool), self.seed, "data")]
