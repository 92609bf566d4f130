"""Putting a run where nodes find it. It can be stopped at any point, and run again."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import sparseloco
from neurons import protocol
from neurons.discovery import TIMEOUT_S, Finder, posts
from neurons.errors import Outage, UserError
from neurons.owner.plan import Plan
from neurons.protocol.amendments import Amendments
from neurons.protocol.commitments import NO_DIGEST, Kind
from neurons.protocol.documents import FormatError, Signed, Signer, read_signed, sha256, sign
from neurons.protocol.keys import Keys
from neurons.protocol.manifest import Manifest
from neurons.protocol.pointers import Pointer
from neurons.protocol.windows import FINALITY_BLOCKS
from neurons.run import Draft, Run
from neurons.storage import Bucket

SIDE_BY_SIDE = 8  # shards in memory at once
HELLO_BLOCKS = 16  # in which the commitment may land
LIVE_VOTE_BLOCKS = 300  # a vote younger than this is a running validator's


@dataclass(frozen=True)
class Published:
    run: Run
    was_current: bool  # nothing had to be done
    committed: bool  # the bucket was named on chain just now


@dataclass(frozen=True)
class Publisher:
    finder: Finder
    bucket: Bucket
    key: Signer
    progress: Callable[[list[str]], Iterable[str]] = iter  # wraps the digests of the shards to upload

    def publish(self, plan: Plan) -> Published:
        chain, block = self.finder.chain, self.finder.chain.finalized()
        named = self._named_on_chain(block)
        last = None
        with suppress(Outage):  # a damaged pointer is simply replaced
            last = self.finder.pointer(self.bucket.address, block)

        params = plan.first_model()
        manifest = self._manifest(plan, sparseloco.model_hash(params))
        run = Run(manifest, self.bucket.address)
        was_current = last is not None and last.run == run.id
        if not was_current and self.bucket.sizes(run.keys.replaced):
            raise UserError(
                f"these settings made the earlier run {run.keys.run}; give another --name to start afresh, "
                "or use model.from_run to go on from its checkpoint"
            )
        if not was_current:
            self._upload_shards(run, plan)
            empty = Amendments(run=run.id, owner=self.key.ss58_address, changes=())
            # Present from the start, because a cache may remember that a file was missing.
            self.bucket.write(run.keys.amendments, sign(empty, self.key).data)
            Run.publish(self.bucket, Draft(manifest, plan.tokenizer, {}, params))
            self._point_at(run)
            if last:
                self.bucket.write(Keys(last.run[:16]).replaced, run.id.encode())
        if not named:
            hello = run.commitment(Kind.HELLO, run.terms.window(0), NO_DIGEST, self.bucket.address)
            chain.commit(hello, expires=chain.head() + HELLO_BLOCKS)
        return Published(run, was_current and named, committed=not named)

    def _named_on_chain(self, block: int) -> bool:
        """Whether the owner's commitment leads here. If not, we will write it, over no live vote."""
        hotkey = self.key.ss58_address
        post = posts(self.finder.chain, block).get(hotkey)
        if post is None or post.address == self.bucket.address:
            return post is not None
        age = block - self.finder.chain.commitments(block)[hotkey].block
        if post.kind is Kind.VOTE and age < LIVE_VOTE_BLOCKS:
            raise UserError(
                "this hotkey validates from another bucket or read key, and nodes look for the run there; "
                f"use the validator's bucket settings, or stop it and wait {LIVE_VOTE_BLOCKS - age} blocks"
            )
        return False

    def _manifest(self, plan: Plan, first_model: str) -> Signed[Manifest]:
        """The same plan gives the same run, so a second try resumes the upload and restarts nobody."""
        owner = self.key.ss58_address
        subnet = self.finder.pointer_key.removesuffix(".json")
        key = f"{subnet}/drafts/{sha256(plan.manifest(owner, first_model, 0).encode())}.json"
        data = self.bucket.read(self.bucket.address, key, limit=Manifest.MAX_BYTES, timeout_s=10 * TIMEOUT_S)
        with suppress(FormatError):
            earlier = read_signed(Manifest, data or b"")
            if earlier.doc == plan.manifest(owner, first_model, earlier.doc.timing.start_block):
                return earlier
        start = self._free_from() + plan.config.timing.start_in_blocks
        manifest = sign(plan.manifest(owner, first_model, start), self.key)
        self.bucket.write(key, manifest.data)
        return manifest

    def _free_from(self) -> int:
        """Nodes see a new run within half a window, and first finish the window that they are in then."""
        head = self.finder.chain.head()
        with suppress(Outage, UserError):
            last = self.finder.run()
            seen = head + last.manifest.timing.window_blocks // 2 + FINALITY_BLOCKS
            if seen >= last.terms.window(0).open:
                return last.terms.at(seen).close
        return head

    def _upload_shards(self, run: Run, plan: Plan) -> None:
        """An object is whole or absent, and its name is its digest."""
        held = self.bucket.sizes(run.keys.folder("data"))
        wanted = [digest for digest in plan.shards if run.keys.shard(digest) not in held]
        digests = iter(self.progress(wanted))
        while group := list(islice(digests, SIDE_BY_SIDE)):
            self.bucket.map(
                lambda digest: self.bucket.write(run.keys.shard(digest), plan.shards[digest]), group
            )

    def _point_at(self, run: Run) -> None:
        pointer = Pointer(
            owner=self.key.ss58_address,
            genesis=self.finder.chain.block_hash(0),
            netuid=self.finder.netuid,
            block=self.finder.chain.head(),
            run=run.id,
            protocol=protocol.VERSION,
        )
        self.bucket.write(self.finder.pointer_key, sign(pointer, self.key).data)
