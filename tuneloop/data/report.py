"""What became of every row."""

from pydantic import BaseModel

from tuneloop.records import Record

FILE = "report.json"

REASONS = {
    "duplicate": "the same as an earlier row",
    "in_test": "its input is in the test set",
    "in_validation": "its input is in the validation set",
    "empty_input": "no input",
    "empty_output": "no output",
    "too_long": "the prompt leaves no room for a response within data.max_length",
    "same_pair": "chosen and rejected are the same, as far as they fit",
    "short_text": "the text is shorter than data.min_text_length",
    "over_validation_limit": "beyond data.validation_limit",
    "over_test_limit": "beyond data.test_limit",
}


class SourceReport(BaseModel):
    digest: str
    columns: dict[str, str]
    rows: int = 0


class SplitReport(BaseModel):
    rows: int = 0
    truncated: int = 0
    tokens: int = 0
    blocks: int | None = None
    """Of a corpus, whose rows are documents."""


class DataReport(Record):
    """`rows_read` equals the rows of all splits plus all that were dropped."""

    rows_read: int
    dropped: dict[str, int]
    truncated: int
    sources: dict[str, SourceReport]
    splits: dict[str, SplitReport]
    template: str
    streamed: bool = False
    """If so, the training rows were only read as far as it took to find the held-out ones."""
    tail_tokens: int = 0
    """Those that data.drop_tail left out."""

    def summary(self) -> str:
        kept = ", ".join(
            f"{split.rows:,} {name}" + (f" in {split.blocks:,} blocks" if split.blocks else "")
            for name, split in self.splits.items()
        )
        dropped = [f"{count:,} {reason}" for reason, count in self.dropped.items()]
        dropped += [f"a tail of {self.tail_tokens:,} tokens"] * bool(self.tail_tokens)
        read = f"{self.rows_read:,} rows read{' ahead of the stream' * self.streamed}"
        return f"{read}: {kept}; dropped: {', '.join(dropped) or 'none'}; truncated: {self.truncated:,}"
