"""Runs a node in real time. It waits for each block that the node yields, and watches the subnet."""

import gc
import time
from collections.abc import Callable

from loguru import logger

from neurons.chain import ChainError
from neurons.common import signals
from neurons.common.errors import UserError
from neurons.common.events import log_event, log_outage
from neurons.node.base import Node
from neurons.node.waits import A_MOMENT
from neurons.protocol.discovery import NoRun, RunFinder
from neurons.protocol.progress import Cause, Stall
from neurons.protocol.run import Run
from neurons.protocol.windows import MOMENTS_A_BLOCK, STALLED_BLOCKS
from neurons.records.verifier import Mismatch

LONGEST_PAUSE_BLOCKS = 4.0
STALLED_PAUSE_BLOCKS = 0.5  # Finality jumps far when a stall ends, so it is polled more often during one.
REPEAT_WARNING_BLOCKS = 5 * STALLED_BLOCKS
MAINTENANCE_BLOCKS = 2  # A shorter wait leaves no time for maintenance.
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
        self.finder = finder
        self.chain = finder.chain
        self.build = build
        self.pinned = pinned
        self.sleep = sleep
        self._next: Run | None = None  # the run to change to
        self._pointer_block = 0  # that of the newest pointer seen, so that an old one leads nobody back
        self._maintained_at: int | None = None  # a block

    def serve(self, run: Run) -> None:
        """It goes on until a signal, an eviction or a newer protocol, each of which raises."""
        run = self._serve(run, self.build(run))
        while True:
            gc.collect()  # The last model must be freed before the next is built.
            run = self._serve(run, self._rebuild(run))

    def _rebuild(self, run: Run) -> Node:
        """Unlike at the start, nobody is watching, so an outage must not end the node."""
        while True:
            with log_outage(f"join run {run.paths.run}"):
                return self.build(run)
            self.sleep(RETRY_S)

    def _serve(self, run: Run, node: Node) -> Run:
        """Drive the node until the owner moves on, and return the run that is next."""
        self._next = None
        self._maintained_at = None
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
                f"our own records do not hold up ({error}); to restore runs/{run.paths.run}/ from the copy "
                "in --state-dir, delete its tip.json in the bucket and start again. If that fails too, "
                "delete its tip.json, origin.json and records in both places, and start with "
                "--standings-from HOTKEY"
            ) from error
        except BaseException:
            node.close()
            raise
        assert self._next  # Nothing else ends the loop.
        if self._next.id == run.id:
            node.close()
        else:
            with log_outage("leave the last run"):
                node.leave()
        return self._next

    def _wait(self, node: Node, block: int) -> bool:
        """Wait until that block is final. Returns False if the node is to leave a run that has not begun."""
        last_final = None
        blocks_to_warning: float = STALLED_BLOCKS
        while True:
            signals.check()
            try:
                final = self.chain.finalized()
                block_time_s = self.chain.block_time_s
            except ChainError as error:
                log_event(
                    "outage", f"Could not reach the chain, and will try again: {str(error)!a}", "WARNING"
                )
                self.sleep(RETRY_S)
                continue
            if block == A_MOMENT:
                self.sleep(block_time_s / MOMENTS_A_BLOCK)
            if final >= block:
                return True
            if block - final >= MAINTENANCE_BLOCKS:
                if self._maintenance_is_due(node, final):
                    self._maintain(node, final)
                    if self._next and final < node.run.manifests.window(0).open:
                        return False
                    continue
                node.poll()
            # Finality can jump a few blocks, so we never sleep the whole way.
            pause = max((block - final - 1) / 2, 1 / MOMENTS_A_BLOCK)
            if final == last_final:
                pause = min(pause, STALLED_PAUSE_BLOCKS)
                blocks_to_warning -= pause
            else:
                pause = min(pause, LONGEST_PAUSE_BLOCKS)
                blocks_to_warning = STALLED_BLOCKS
            if blocks_to_warning < 0:
                remedy = Stall(window=node.window.number, cause=Cause.NO_FINALITY).remedy
                message = f"The chain has finalized nothing since block {final:,}. {remedy}"
                log_event("stalled", message, "WARNING", stalled=1, cause=Cause.NO_FINALITY.value)
                blocks_to_warning = REPEAT_WARNING_BLOCKS
            last_final = final
            self.sleep(pause * block_time_s)

    def _maintenance_is_due(self, node: Node, final: int) -> bool:
        half_a_window = node.manifest.timing.window_blocks / 2
        return self._maintained_at is None or final - self._maintained_at >= half_a_window

    def _maintain(self, node: Node, final: int) -> None:
        self._maintained_at = final
        with log_outage("look at the subnet"):
            self._require_registered(node.hotkey, final)
            if self._next is None and (moved := self._moved(node.run, final)):
                what = "its bucket's address" if moved.id == node.run.id else f"to run {moved.paths.run}"
                logger.info("The owner has changed {}; we follow after this window", what)
                self._next = moved
                node.stop = node.window.number + 1 if final >= node.window.open else node.window.number
        with log_outage("tidy up"):
            node.maintain()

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
        except NoRun as error:  # That is no reason to leave the run that we are on.
            logger.warning("{}", error)
            return None
        if pointer.block < self._pointer_block:
            return None
        self._pointer_block = pointer.block
        return None if (pointer.run, address) == (run.id, run.address) else self.finder.run(pointer.run)
