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
}


class SourceReport(BaseModel):
    digest: str
    columns: dict[str, str]
    rows: int = 0


class SplitReport(BaseModel):
    rows: int = 0
    truncated: int = 0
    tokens: int = 0


class DataReport(Record):
    """`rows_read` equals the rows of all splits plus all that were dropped."""

    rows_read: int
    dropped: dict[str, int]
    truncated: int
    sources: dict[str, SourceReport]
    splits: dict[str, SplitReport]
    template: str

    def summary(self) -> str:
        kept = ", ".join(f"{split.rows:,} {name}" for name, split in self.splits.items())
        dropped = ", ".join(f"{count:,} {reason}" for reason, count in self.dropped.items()) or "none"
        return f"{self.rows_read:,} rows read: {kept}; dropped: {dropped}; truncated: {self.truncated:,}"
