"""What all sections of the params share."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
ONE_IS_A_LIST = BeforeValidator(lambda value: [value] if isinstance(value, str | dict) else value)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, value: Any) -> Any:
        """A section whose lines are all commented out reads as null."""
        return {} if value is None else value

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)
