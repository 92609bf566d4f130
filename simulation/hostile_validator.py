"""A hostile validator. It may have most of the stake, but never over half of the voters' weight."""

from contextlib import suppress
from dataclasses import replace
from random import Random

import torch

import sparseloco
from neurons.chain import ChainError
from neurons.checkpoint import checkpoint_files
from neurons.protocol.certificates import Certificate, Certificates, FinalStep, Result
from neurons.protocol.commitments import Commitment, Kind
from neurons.protocol.documents import sha256, sign, signature_of
from neurons.protocol.pointers import Catalog, CheckpointInfo
from neurons.protocol.run import Run
from neurons.protocol.steps import OuterStep
from neurons.protocol.votes import Vote
from neurons.protocol.windows import Window
from neurons.sandbox.subnet import throwaway_key
from neurons.training.master_params import MasterParams
from simulation import toy
from simulation.outside import Hang, Site, ToyBucket, World

TRICKS = (
    *("silent", "fair", "withholds", "equivocates", "empty", "serves one", "hangs", "bad step"),
    *("own model", "own history", "claims a later head", "hides its head", "signs two steps"),
)


class HostileValidator:
    """It sees into every bucket, and alters others' proposals. Its only model has random parameters."""

    def __init__(self, world: World, name: str, readers: list[str]) -> None:
        self.world = world
        self.readers = readers
        self.key = throwaway_key(0, name)
        self.hotkey: str = self.key.ss58_address
        self.site = world.sites[name] = Site(name, serve=self._serve)
        self.bucket = ToyBucket(world, self.site)
        self.tricks: tuple[str, ...] = TRICKS
        noise = torch.Generator().manual_seed(0)
        self.params = {name: torch.randn(zeros.shape, generator=noise) for name, zeros in toy.zeros().items()}
        self.model = sparseloco.model_hash(self.params)
        self._trick = "silent"
        self._shown: dict[str, OuterStep] = {}  # its proposal, by reader
        self._friend = ""  # the reader whose version it votes for
        self._proposal = ""  # its key
        self._votes: list[bytes] = []  # signed, for the miners

    def act(self, run: Run, window: Window, head: FinalStep) -> None:
        """Just before the others look for proposals. `head` is the true one."""
        random = self.world.draws(self.site.name, window.number)
        self._trick = random.choice(self.tricks)
        self._friend = random.choice(self.readers)
        self._shown = {}
        self._votes = []
        self._proposal = run.paths.proposal(window.number)
        self.world.fired[f"validator: {self._trick}"] += 1
        if self._trick == "silent":
            return
        digest = sha256(random.randbytes(8))
        if self._trick in ("own model", "own history"):
            digest = self._serve_own_model(run.at(window.number), window, head)
        elif seen := [OuterStep.decode(data) for data in self._copies(self._proposal)]:
            fair = random.choice(seen)
            self._shown = {reader: self._altered(fair, random) for reader in self.readers}
            if self._trick not in ("withholds", "equivocates"):
                digest = (step := self._shown[self._friend]).digest
                self.site.objects[run.paths.step(digest)] = step.encode()
        signed = [step for reader, step in self._shown.items() if self._signs_for(reader)]
        self._votes = [sign(Vote(run=run.id, voter=self.hotkey, step=step), self.key).data for step in signed]
        vote = Commitment.decode(run.commitment(Kind.VOTE, window, digest, self.bucket.address, head))
        if self._trick == "claims a later head":
            vote = replace(vote, head_window=window.number - 1, head=digest[:16])
        elif self._trick == "hides its head":
            vote = replace(vote, head_window=-1)
        with suppress(ChainError):
            self.world.chain.commit(self.hotkey, vote.encode(), window.close)

    def _signs_for(self, reader: str) -> bool:
        return reader == self._friend or self._trick == "signs two steps"

    def _serve_own_model(self, run: Run, window: Window, head: FinalStep) -> str:
        """With all that would make it final if anyone else had signed: a step, checkpoint and certificate."""
        parent = head.step if self._trick == "own model" else run.id
        applied = min(head.applied, run.manifest.outer.steps - 1)
        step = OuterStep(parent=parent, window=window.number, model=self.model, applied=applied, updates=())
        final = FinalStep(step=step.digest, window=window.number, applied=applied)
        result = Result(run=run.id, revision=run.revision, final=final, model=self.model)
        signature = signature_of(result.digest, self.key)
        forged = dict.fromkeys([*run.manifest.voters, self.hotkey], signature)
        certificates = Certificates(certificates=(Certificate(result=result, signatures=forged),))
        saved = CheckpointInfo(model=self.model, applied=applied, window=window.number)
        catalog = Catalog(run=run.id, validator=self.hotkey, checkpoints=(saved,))
        checkpoint_files.save(self.bucket, run.paths, MasterParams(self.params))
        self.bucket.write(run.paths.step(step.digest), step.encode())
        self.bucket.write(run.paths.latest_certificates, certificates.encode())
        self.bucket.write(run.paths.catalog, sign(catalog, self.key).data)
        self._shown = dict.fromkeys(self.readers, step)
        return step.digest

    def _altered(self, step: OuterStep, random: Random) -> OuterStep:
        shuffled = tuple(random.sample(step.updates, len(step.updates)))
        changes: dict[str, dict[str, object]] = {
            "equivocates": {"updates": shuffled},
            "signs two steps": {"updates": shuffled},
            "serves one": {"updates": step.updates[::-1]},
            "empty": {"updates": (), "next_allotment": step.allotment and step.allotment.followed_by(())},
            "bad step": {random.choice(["parent", "model"]): "cd" * 32},
        }
        return step.model_copy(update=changes.get(self._trick, {}))

    def _serve(self, reader: str, key: str) -> bytes | None:
        if self._trick == "serves one" and reader != self._friend:
            return None
        if key == self._proposal and reader in self._shown:
            return self._shown[reader].encode()
        if self._trick == "hangs":
            raise Hang
        if key.endswith("/vote.json") and self._votes:
            return self.world.draws(self.site.name, self._proposal, reader).choice(self._votes)
        return next(iter(self._copies(key)), None) if "/mirror/" in key else self.site.objects.get(key)

    def _copies(self, key: str) -> list[bytes]:
        sites = (self.world.sites[reader] for reader in self.readers)
        return [site.objects[key] for site in sites if key in site.objects]
