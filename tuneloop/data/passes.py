"""One pass over the documents of a stream, which can be taken up again anywhere."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
from pydantic import BaseModel

from tuneloop.data.blocks import DOCUMENTS_AT_ONCE, Document, StreamPlan, documents, next_chunk
from tuneloop.data.selection import Part, Source
from tuneloop.data.text import RawRow

ROWS_IN_A_BEAT = 1000


class Place(BaseModel):
    """How far one part of the source has been read."""

    shard: int = 0
    row: int = 0
    """In that shard."""
    rows: int = 0
    """In all."""
    chunks: int = 0
    done: bool = False


class Position(BaseModel):
    epoch: int
    places: list[Place]
    documents: int = 0
    dropped: Counter[str] = Counter()


def read_on(
    source: Source, plan: StreamPlan, start: Position, seed: int, beat: Callable[[], None]
) -> Iterator[tuple[list[Document], Position]]:
    """The training documents in chunks, each with the position after it. The parts of a source take turns."""
    position = start.model_copy(deep=True)

    def for_training(part: Part, place: Place) -> Iterator[Document]:
        for document in documents(_rows(part, place, [seed, position.epoch], beat), plan.column, position.dropped):
            if (split := plan.held_out.split_of(document.key)) == "train":
                yield document
            else:
                position.dropped[f"in_{split}"] += 1
        place.done = True

    streams = [(place, for_training(part, place)) for part, place in zip(source.parts, position.places, strict=True)]
    while live := [(place, stream) for place, stream in streams if not place.done]:
        place, stream = min(live, key=lambda pair: pair[0].chunks)
        # No more than the buffer can mix with the other parts.
        chunk = next_chunk(stream, min(DOCUMENTS_AT_ONCE, plan.shuffle_buffer))
        place.chunks, position.documents = place.chunks + 1, position.documents + len(chunk)
        yield chunk, position.model_copy(deep=True)


def _rows(part: Part, place: Place, seed: list[int], beat: Callable[[], None]) -> Iterator[RawRow]:
    """Moves `place` along. Earlier shards are not opened, and the earlier rows of its own are only parsed."""
    found, start, stop = part.span()
    shards = found.shards()
    # A count means the first so many, so only a part without one can have its shards in a new order.
    order = range(len(shards)) if start or stop else np.random.default_rng(seed).permutation(len(shards))
    while place.shard < len(shards) and place.rows != stop:
        for number, raw in enumerate(islice(shards[order[place.shard]](), stop and place.row + stop - place.rows), 1):
            if number % ROWS_IN_A_BEAT == 0:
                beat()
            if number > place.row:
                place.row, place.rows = number, place.rows + 1
                if place.rows > start:
                    yield raw
        place.shard, place.row = place.shard + 1, 0
