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

    @property
    def metrics(self) -> dict[str, float]:
        return {
            "loss": self.loss,
            "grad_norm": self.grad_norm,
            "learning_rate": self.learning_rate,
            "tokens_per_second": self.tokens / self.seconds,
            "peak_memory_gb": self.peak_memory / 1e9,
        }


class Validation(BaseModel):
    kind: Literal["validation"] = "validation"
    step: int
    loss: float

    @property
    def metrics(self) -> dict[str, float]:
        return {"validation_loss": self.loss}


Event = Annotated[Notice | Progress | Step | Validation, Field(discriminator="kind")]
