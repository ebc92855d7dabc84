"""Every key of a pipeline in params.yaml. Each description also becomes a comment in a new project."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, value: Any) -> Any:
        """A section whose lines are all commented out reads as null."""
        return {} if value is None else value


class LoraParams(Section):
    r: Count = Field(16, description="rank")
    alpha: Positive = Field(32, description="the update is scaled by alpha / r")
    dropout: Share = Field(0, description="dropout on the adapter's input")
    targets: list[Text] | None = Field(None, min_length=1, description="layer names; default: all linear")


class ModelParams(Section):
    name: Text = Field(description="a Hub id or a folder")
    revision: Text | None = Field(None, description="a Hub branch, tag or commit; default: main")
    lora: LoraParams | None = Field(None, description="omit for a full fine-tune")
    quantize: Literal["8bit", "4bit"] | None = Field(None, description="8bit or 4bit; needs lora")
    trust_remote_code: bool = Field(False, description="run the Python code that comes with the model")
    config: dict[str, Any] = Field({}, description="values to replace in the model's config.json")

    @model_validator(mode="after")
    def _has_weights_to_train(self) -> Self:
        if self.quantize and not self.lora:
            raise ValueError("quantised weights cannot be trained themselves: add `lora: {r: 16}`")
        return self


class SplitNames(Section):
    train: Text = Field("train", description="the split that data.train reads")
    validation: Text = Field("validation", description="the split that data.validation reads")
    test: Text = Field("test", description="the split that data.test reads")


class DataParams(Section):
    train: Text = Field(description="a file, folder, glob or Hub dataset")
    validation: Text | None = Field(None, description="watched while training; omit to split it from train")
    test: Text | None = Field(None, description="what the gate judges on; omit to split it from train")
    columns: dict[str, Text] = Field({}, description="role: column; omit to detect")
    template: Text = Field("auto", description="auto, alpaca, chat, plain, or a string with {role} fields")
    prefix: str = Field("", description="put before every input")
    max_length: Annotated[int, Field(ge=2)] = Field(
        512, description="tokens in an example, or in an encoder's input; by default never above the model's limit"
    )
    max_target_length: Count | None = Field(None, description="tokens in a response; default: max_length")
    none_word: Text = Field("none", description="for ner: the answer when a text has no entity")
    test_fraction: Share = Field(0.1, description="share of inputs held out when there is no data.test")
    validation_fraction: Share = Field(0.05, description="the same, when there is no data.validation")
    validation_limit: Count = Field(500, description="most validation rows to keep")
    subset: Text | None = Field(None, description="a Hub dataset's configuration")
    revision: Text | None = Field(None, description="a Hub dataset's branch, tag or commit")
    splits: SplitNames = Field(SplitNames(), description="for a Hub dataset or a saved DatasetDict")

    @model_validator(mode="after")
    def _leave_rows_to_train_on(self) -> Self:
        if self.test_fraction + self.validation_fraction >= 1:
            raise ValueError("test_fraction and validation_fraction must add up to less than 1")
        if self.test is None and self.test_fraction == 0:
            raise ValueError("the gate needs test rows: set test, or a test_fraction above 0")
        return self

    @property
    def sources(self) -> dict[str, str]:
        """The source of each split that has one of its own."""
        named = {"train": self.train, "validation": self.validation, "test": self.test}
        return {split: source for split, source in named.items() if source is not None}


class FsdpParams(Section):
    offload: bool = Field(False, description="keep weights, gradients and the optimiser on the CPU")
    reshard: bool = Field(True, description="false keeps blocks gathered between the two passes")


class DeepSpeedParams(Section):
    stage: Annotated[int, Field(ge=1, le=3)] = Field(2, description="the ZeRO stage")
    offload: bool = Field(False, description="keep the optimiser on the CPU")
    offload_parameters: bool = Field(False, description="keep the weights there too")

    @model_validator(mode="after")
    def _only_shards_are_offloaded(self) -> Self:
        if self.offload_parameters and self.stage != 3:
            raise ValueError("offload_parameters needs stage 3")
        return self


class TrainParams(Section):
    epochs: Positive | None = Field(None, description="passes over the data; default: 3")
    steps: Count | None = Field(None, description="optimiser steps, in place of epochs")
    batch_size: Count = Field(8, description="examples in a step, over all processes")
    learning_rate: Positive | None = Field(None, description="peak rate; default: the recipe's")
    lr_schedule: Literal["constant", "linear", "cosine", "step"] = Field(
        "linear", description="decay after warm-up: constant, linear, cosine or step"
    )
    lr_decay: Annotated[float, Field(gt=0, le=1)] = Field(0.85, description="step's factor after each epoch")
    warmup: Annotated[float, Field(ge=0)] = Field(0.05, description="steps, or below 1 a share of the run")
    warmup_shape: Literal["linear", "log"] = Field("linear", description="linear or log")
    weight_decay: Annotated[float, Field(ge=0)] = Field(0, description="AdamW's, on matrices only")
    betas: Annotated[list[Share], Field(min_length=2, max_length=2)] = Field([0.9, 0.999], description="AdamW's")
    epsilon: Positive = Field(1e-8, description="AdamW's")
    max_grad_norm: Annotated[float, Field(ge=0)] = Field(1, description="gradient clipping; 0 turns it off")
    seed: Annotated[int, Field(ge=0, lt=2**32)] = Field(42, description="for data order, adapters and dropout")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = Field("auto", description="auto, fp32, bf16 or fp16")
    export_precision: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        "auto", description="auto is fp32 below a billion parameters, else the training precision"
    )
    strategy: Text = Field("ddp", description="ddp, fsdp or deepspeed")
    fsdp: FsdpParams = Field(FsdpParams(), description="for that strategy")
    deepspeed: DeepSpeedParams = Field(DeepSpeedParams(), description="or the path of a deepspeed.json")
    accelerate_config: Text | None = Field(None, description="the path of an Accelerate YAML file")
    gradient_checkpointing: bool = Field(False, description="recompute activations to save memory")
    deterministic: bool = Field(False, description="repeatable CUDA kernels, at some cost in speed")
    validation_steps: Count | None = Field(None, description="steps between validations; default: a fifth")
    early_stopping: Count | None = Field(
        None, description="stop after this many validations without a new best, and export the best"
    )
    checkpoint_steps: Count | None = Field(None, description="steps between checkpoints")
    checkpoint_minutes: Positive = Field(15, description="longest time between checkpoints")
    keep_checkpoints: Count = Field(2, description="how many of the latest to keep, beside the best")
    export_each_epoch: bool = Field(False, description="also leave a usable model after each epoch")
    report_to: list[Literal["tensorboard", "wandb"]] = Field([], description="tensorboard, wandb; besides MLflow")

    @field_validator("report_to", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_meaning(self) -> Self:
        if self.epochs is not None and self.steps is not None:
            raise ValueError("set epochs or steps, not both")
        if self.warmup > 1 and self.warmup % 1:
            raise ValueError("warmup is a whole number of steps, or a share below 1")
        return self


class LaunchParams(Section):
    backend: Text = Field("local", description="where the workers start")
    launcher: Text = Field("torchrun", description="torchrun, deepspeed or accelerate")
    processes: Count = Field(1, description="workers on each machine; one for each GPU")
    nodes: Count = Field(1, description="machines; the others run `tuneloop join`")
    rendezvous: Text | None = Field(None, description="this machine's host:port, as the others reach it")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto, cpu or cuda")
    micro_batch_size: Count = Field(8, description="most examples that a worker holds at once")
    threads: Count | None = Field(None, description="CPU threads for each worker; default: an equal share")
    devices_per_model: Count = Field(1, description="GPUs that one copy of the model spans in evaluation")
    hang_minutes: Positive = Field(30, description="workers that are silent this long are restarted")

    @model_validator(mode="after")
    def _can_meet(self) -> Self:
        if (self.nodes > 1 or self.rendezvous) and not re.fullmatch(r"[\w.:-]+:\d{1,5}", self.rendezvous or ""):
            raise ValueError("several nodes need a rendezvous of the form host:port, such as 10.0.0.1:29500")
        return self

    @property
    def world_size(self) -> int:
        return self.nodes * self.processes


class EvaluateParams(Section):
    limit: Count | None = Field(None, description="most test rows to score; default: all")
    max_new_tokens: Count = Field(128, description="longest generated output")
    num_beams: Count = Field(1, description="1 is greedy")


class Guard(Section):
    min: float | None = Field(None, description="the candidate must score at least this")
    max: float | None = Field(None, description="the candidate must score at most this")

    @model_validator(mode="after")
    def _bounds_something(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("a guard needs min or max")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max, so nothing could pass")
        return self


class GateParams(Section):
    metric: Text | None = Field(None, description="what must improve; default: the recipe's")
    min_gain: float = Field(0, description="the gain's lower bound must exceed this; negative allows a loss")
    min_examples: Annotated[int, Field(ge=5)] = Field(30, description="with fewer, the verdict is undecided")
    guards: dict[str, Guard] = Field({}, description="bounds on other metrics, as in stop_rate: {min: 90}")


class Pipeline(Section):
    recipe: Text = Field(description="the training method")
    model: ModelParams
    data: DataParams
    train: TrainParams = TrainParams()
    launch: LaunchParams = LaunchParams()
    evaluate: EvaluateParams = EvaluateParams()
    gate: GateParams = GateParams()
