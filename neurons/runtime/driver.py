"""The driver in real time: waiting for blocks, and watching the subnet meanwhile."""

import gc
import time
from collections.abc import Callable

from loguru import logger

from neurons.chain import ChainError
from neurons.common import signals
from neurons.common.errors import UserError
from neurons.common.events import log_event, log_outage
from neurons.node.base import Node
from neurons.protocol.discovery import NoRun, RunFinder
from neurons.protocol.progress import Cause, Stall
from neurons.protocol.run import Run
from neurons.protocol.windows import STALLED_BLOCKS
from neurons.records.verifier import Mismatch

POLLS_A_BLOCK = 4  # once the awaited block is near
TIDY_BLOCKS = 2  # the least wait that leaves time for it
RETRY_S = 3.0


class Driver:
    """With `pinned`, it stays on the run that --run named. Otherwise it follows the owner's pointer."""

    def __init__(
        self,
        finder: RunFinder,
        build: Callable[[Run], Node],
        pinned: str | None = None,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.finder, self.chain = finder, finder.chain
        self.build, self.pinned, self.sleep = build, pinned, sleep
        self._next: Run | None = None
        self._pointer_block = 0
        self._watched_at: int | None = None

    def serve(self, run: Run) -> None:
        """Until a signal, an eviction or a newer protocol, each of which raises."""
        run = self._serve(run, self.build(run))
        while True:
            gc.collect()  # the last model, before the next is built
            run = self._serve(run, self._rebuild(run))

    def _rebuild(self, run: Run) -> Node:
        """Unlike at the start, nobody is watching, so an outage must not end the node."""
        while True:
            with log_outage(f"join run {run.paths.run}"):
                return self.build(run)
            self.sleep(RETRY_S)

    def _serve(self, run: Run, node: Node) -> Run:
        self._next, self._watched_at = None, None
        start = run.manifests.window(0).open
        log_event(
            "ready", f"Joined run {run.manifest.name} ({run.paths.run}), which starts at block {start:,}"
        )
        try:
            for block in node.loop():
                if not self._wait(node, block):
                    break
        except Mismatch as error:
            raise UserError(
                f"our own records do not hold up ({error}); to restore runs/{run.paths.run}/ from the copy in "
                "--state-dir, delete its tip.json in the bucket and start again. If that fails too, delete "
                "its tip.json, origin.json and records in both places, and start with --standings-from HOTKEY"
            ) from error
        except BaseException:
            node.close()
            raise
        assert self._next  # nothing else ends the loop
        if self._next.id == run.id:
            node.close()
        else:
            with log_outage("put the last run away"):
                node.leave()
        return self._next

    def _wait(self, node: Node, block: int) -> bool:
        """Until that block is final. False if the node is to be left before its run has begun."""
        last, stalled = None, 0.0
        while True:
            signals.check()
            try:
                final, block_time_s = self.chain.finalized(), self.chain.block_time_s
            except ChainError as error:
                log_event(
                    "outage", f"Could not reach the chain, and will try again: {str(error)!a}", "WARNING"
                )
                self.sleep(RETRY_S)
                continue
            if final >= block:
                return True
            if block - final >= TIDY_BLOCKS and self._watch(node, final):
                if self._next and final < node.run.manifests.window(0).open:
                    return False
                continue
            # Finality can jump a few blocks, so never sleep the whole way. After a stall it jumps many.
            pause = min(max((block - final - 1) / 2, 1 / POLLS_A_BLOCK), 0.5 if final == last else 4)
            last, stalled = final, stalled + pause if final == last else 0.0
            if stalled > STALLED_BLOCKS:
                remedy = Stall(window=node.window.number, cause=Cause.NO_FINALITY).remedy
                message = f"The chain has finalized nothing since block {final:,}. {remedy}"
                log_event("stalled", message, "WARNING", stalled=1, cause=Cause.NO_FINALITY.value)
                stalled = -4.0 * STALLED_BLOCKS
            self.sleep(pause * block_time_s)

    def _watch(self, node: Node, final: int) -> bool:
        """The chores, if half a window has passed since they were last done."""
        if (
            self._watched_at is not None
            and 2 * (final - self._watched_at) < node.manifest.timing.window_blocks
        ):
            return False
        self._watched_at = final
        with log_outage("look at the subnet"):
            self._require_registered(node.hotkey, final)
            if self._next is None and (moved := self._moved(node.run, final)):
                what = "its bucket's address" if moved.id == node.run.id else f"to run {moved.paths.run}"
                logger.info("The owner has changed {}; we follow after this window", what)
                self._next, node.stop = moved, node.window.number + (final >= node.window.open)
        with log_outage("tidy up"):
            node.maintain()
        return True

    def _require_registered(self, hotkey: str, final: int) -> None:
        graph = self.chain.metagraph(final)
        if (me := graph.neurons.get(hotkey)) is None:
            raise UserError(
                f"hotkey {hotkey} was evicted from subnet {self.finder.netuid}: a new registration has taken "
                "its uid. To go on, register again with `btcli subnets register`, and start the node again"
            )
        log_event(
            "chain",
            f"Block {final:,}: uid {me.uid}, incentive {me.incentive:.2%}",
            "DEBUG",
            block=final,
            incentive=me.incentive,
            weights_age_blocks=final - me.weights_set_at,
            immune_blocks=max(me.registered_at + graph.immunity_blocks - final, 0),
        )

    def _moved(self, run: Run, final: int) -> Run | None:
        """The run to change to: a new one, or this one at a new address."""
        if self.pinned:
            return None
        try:
            address, pointer = self.finder.current(final)
        except NoRun as error:  # no reason to leave the one that we are on
            logger.warning("{}", error)
            return None
        if pointer.block < self._pointer_block:
            return None
        self._pointer_block = pointer.block
        return None if (pointer.run, address) == (run.id, run.address) else self.finder.run(pointer.run)
