"""`post` on the embedded chain, with faults in one hotkey's connection."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import pytest

from neurons.chain import ChainError, Slot
from neurons.chain.embedded import Connection, EmbeddedChain, Limits
from neurons.chain.posting import post

START, DEADLINE = 20, 35


@dataclass
class Flaky(Connection):
    down: range = range(0)  # blocks in which every call fails
    lost_answers: int = 0
    dropped_writes: int = 0  # the answer says that they landed
    writes: list[int] = field(default_factory=list)  # the head at each write that landed
    failures: int = 0

    def head(self) -> int:
        self._reach()
        return super().head()

    def finalized(self) -> int:
        self._reach()
        return super().finalized()

    def own_commitment(self) -> Slot | None:
        self._reach()
        return super().own_commitment()

    def commit(self, data: bytes, expires: int) -> None:
        self._reach()
        if self.dropped_writes:
            self.dropped_writes -= 1
            return
        super().commit(data, expires)
        self.writes.append(self.chain.head)
        if self.lost_answers:
            self.lost_answers -= 1
            raise ChainError("the answer was lost")

    def _reach(self) -> None:
        if self.chain.head in self.down:
            self.failures += 1
            raise ChainError("it limits our requests")


def connect(limits: Limits | None = None, **faults) -> Flaky:
    chain = EmbeddedChain("owner", limits)
    chain.register("a")
    chain.advance(START)
    return Flaky(chain, "a", **faults)


def drive(ours: Flaky, waits: Iterator[int]) -> None:
    for block in waits:
        assert block <= DEADLINE
        ours.chain.advance(max(block + ours.chain.limits.finality_blocks - ours.chain.head, 0))


def test_a_first_try_that_is_read_back_waits_for_nothing():
    ours = connect()
    assert list(post(ours, b"commitment", DEADLINE)) == []
    assert ours.own_commitment() == Slot(b"commitment", START + 1)


def test_a_slot_that_holds_the_bytes_needs_no_write():
    ours = connect()
    ours.chain.commit("a", b"commitment", DEADLINE)
    assert list(post(ours, b"commitment", DEADLINE)) == []
    assert ours.writes == []


@pytest.mark.parametrize("back_at", [START + 1, START + 7, DEADLINE - 1])
def test_it_commits_in_the_first_block_after_an_outage(back_at):
    ours = connect(down=range(back_at))
    drive(ours, post(ours, b"commitment", DEADLINE))
    assert ours.failures
    assert ours.writes == [back_at]


@pytest.mark.parametrize("back_at", [START, DEADLINE - 1])
def test_a_write_whose_answer_was_lost_is_not_repeated(back_at):
    ours = connect(down=range(back_at), lost_answers=1)
    drive(ours, post(ours, b"commitment", DEADLINE))
    assert (ours.lost_answers, ours.writes) == (0, [back_at])


def test_a_write_that_is_not_read_back_is_repeated():
    ours = connect(dropped_writes=2)
    drive(ours, post(ours, b"commitment", DEADLINE))
    assert ours.writes == [START + 2]


def test_an_accepted_write_stands_if_the_chain_cannot_be_read_afterwards():
    class DownAfterWrite(Flaky):
        def commit(self, data: bytes, expires: int) -> None:
            super().commit(data, expires)
            self.down = range(10**6)

    ours = DownAfterWrite(connect().chain, "a")
    drive(ours, post(ours, b"commitment", DEADLINE))
    assert ours.failures
    assert ours.writes == [START]


@pytest.mark.parametrize("back_at", [DEADLINE, 10**6])
def test_it_gives_up_at_the_deadline_and_names_the_cause(back_at):
    ours = connect(down=range(back_at))
    with pytest.raises(ChainError, match=f"by block {DEADLINE}: it limits our requests"):
        drive(ours, post(ours, b"commitment", DEADLINE))
    assert ours.writes == []
    assert ours.chain.head >= DEADLINE


def test_a_spent_budget_is_tried_again_in_the_next_epoch():
    ours = connect(Limits(tempo_blocks=30, commitment_budget_bytes=100))
    ours.chain.commit("a", b"earlier", DEADLINE)
    drive(ours, post(ours, b"commitment", DEADLINE))
    assert ours.writes == [30]
