"""What a folder is being made from, and how far that has got.

A change to how files are read, cut or held out changes what the cursor means, and so raises the version.
"""

from typing import Annotated

from pydantic import Field

from gauntlet.schema import Count, Digest, Frozen
from neurons.corpus.notes import NoteCount
from neurons.corpus.prepared import Index
from neurons.protocol.documents import Document
from neurons.protocol.manifest import ShardSpec, Whole


class PrepareSettings(Frozen):
    """All that decides the result. Apart from `inputs`, each is named after its option."""

    inputs: Digest
    tokenizer: Digest | None  # None if one is trained
    end_of_text: Count | None
    vocabulary: Whole | None  # None if a tokenizer is given
    sequence_length: Annotated[int, Field(ge=2, le=2**24)]
    field: str
    held_out: Whole
    shard_sequences: Whole
    max_tokens: Whole | None
    encoding: str | None = Field(default=None, exclude_if=lambda name: name is None)  # None if detected


class PrepareProgress(Document):
    """The content of progress.json: all that a stopped run needs in order to go on."""

    KIND = "progress"
    MAX_BYTES = Index.MAX_BYTES

    settings: PrepareSettings
    tokenizer: Digest
    vocabulary: Whole
    end_of_text: Count
    total_characters: Count

    cursor: tuple[Count, Count] = (0, 0)
    carry: tuple[Annotated[int, Field(ge=0, lt=2**32)], ...] = ()  # tokens before the cursor, in no row yet
    shards: tuple[ShardSpec, ...] = ()
    held_out: ShardSpec | None = None  # the held-out shard so far
    finished: bool = False

    documents: Count = 0
    characters: Count = 0
    tokens: Count = 0
    repeats: Count = 0  # rows that were left out for being the same as a held-out one
    notes: dict[str, NoteCount] = Field(default_factory=dict)

    def index(self) -> Index | None:
        """The index of the shards that are written so far, if there are any."""
        if not self.shards or self.held_out is None:
            return None
        return Index(
            tokenizer=self.tokenizer,
            vocabulary=self.vocabulary,
            end_of_text=self.end_of_text,
            sequence_length=self.settings.sequence_length,
            shards=self.shards,
            held_out=self.held_out,
        )
