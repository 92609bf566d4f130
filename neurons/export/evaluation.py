"""All that `gauntlet eval` finds out about one model."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from neurons.corpus.text import Corpus
from neurons.export import texts
from neurons.export.harness import Harness, Scores
from neurons.export.model import TrainedModel
from neurons.export.sampling import Sampler, Sampling
from neurons.export.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    step: int
    model_hash: str
    loss: float  # held out
    recorded_loss: float | None
    final_loss: float | None  # on the held-out data of the run's final phase
    data_loss: float | None  # on the user's text
    sample: str | None
    tasks: Scores


@dataclass(frozen=True)
class ModelEvaluator:
    """Making one reads all that it needs from the buckets, so that an outage cannot stop it later."""

    trained: TrainedModel
    vocabulary: Vocabulary
    held_out: list[Tensor]
    final: list[Tensor]
    own: list[Tensor]
    sampler: Sampler | None
    harness: Harness | None
    micro_batch: int | None

    @classmethod
    def of(
        cls,
        trained: TrainedModel,
        corpus: Corpus | None,
        sampling: Sampling,
        harness: Harness | None,
        micro_batch: int | None,
    ) -> Self:
        vocabulary = Vocabulary.of(trained.tokenizer_json, trained.manifest.model)
        data = trained.manifest.data
        sampler = Sampler(trained, vocabulary, sampling) if sampling.tokens else None
        own = texts.batches(corpus, vocabulary, data.sequence_length) if corpus else []
        final = [trained.held_out(final=True)] if data.final else []
        return cls(trained, vocabulary, [trained.held_out()], final, own, sampler, harness, micro_batch)

    def evaluate(self) -> Evaluation:
        """Evaluate the model that `trained` holds now."""
        trained = self.trained
        size = trained.batch_size(self.micro_batch)
        return Evaluation(
            step=trained.step,
            model_hash=trained.hash,
            loss=trained.loss(self.held_out, size),
            recorded_loss=trained.recorded_loss,
            final_loss=trained.loss(self.final, size) if self.final else None,
            data_loss=trained.loss(self.own, size) if self.own else None,
            sample=self.sampler.sample() if self.sampler else None,
            tasks=self.harness.scores(trained, self.vocabulary, size) if self.harness else {},
        )
