"""What workers report while they run."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field


class Notice(BaseModel):
    kind: Literal["notice"] = "notice"
    text: str
    warning: bool = False


class Progress(BaseModel):
    kind: Literal["progress"] = "progress"
    done: int
    total: int


class Step(BaseModel):
    # The gradient norm of an fp16 step that overflowed, and was skipped, is infinite.
    model_config = ConfigDict(ser_json_inf_nan="constants")

    kind: Literal["step"] = "step"
    step: int
    total: int
    loss: float
    grad_norm: float
    learning_rate: float
    tokens: int
    seconds: float
    peak_memory: int
    """Bytes, on the first process's device."""
    measures: dict[str, float] = {}
    """What the recipe adds, such as a reward."""

    @property
    def metrics(self) -> dict[str, float]:
        return {
            "loss": self.loss,
            "grad_norm": self.grad_norm,
            "learning_rate": self.learning_rate,
            "tokens_per_second": self.tokens / self.seconds,
            "peak_memory_gb": self.peak_memory / 1e9,
            **self.measures,
        }


class Sample(BaseModel):
    """One prompt, answered with the same random numbers by the model as it started and as it is."""

    prompt: str
    before: str
    after: str
    reward_before: float
    reward_after: float


class Validation(BaseModel):
    kind: Literal["validation"] = "validation"
    step: int
    loss: float
    measures: dict[str, float] = {}
    samples: list[Sample] = []

    @property
    def metrics(self) -> dict[str, float]:
        return {f"validation_{name}": value for name, value in {"loss": self.loss, **self.measures}.items()}


Event = Annotated[Notice | Progress | Step | Validation, Field(discriminator="kind")]
