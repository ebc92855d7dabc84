"""Loads the base model, and adds adapters to it."""

from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from tuneloop.config.schema import LoraParams
from tuneloop.errors import ParamsError, suggest
from tuneloop.loading import load_network
from tuneloop.training.job import TrainJob


def load(job: TrainJob, dtype: torch.dtype) -> Any:
    """The model to train. Frozen weights are in `dtype`, and trained ones always in fp32."""
    model = load_network(job.base, job.base.encoder_decoder, dtype=dtype if job.model.lora else torch.float32)
    # Every rank draws the same adapters.
    torch.manual_seed(job.train.seed)
    return add_lora(model, job.model.lora) if job.model.lora else model


def add_lora(model: Any, lora: LoraParams) -> Any:
    import peft

    head = model.get_output_embeddings()
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D) and layer is not head
    }
    short_names = sorted({name.rpartition(".")[2] for name in layers})
    for target in lora.targets or []:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            raise ParamsError(
                f"model.lora.targets: there is no linear layer {target!r}. {suggest(target, short_names)}"
            )
    config = peft.LoraConfig(
        r=lora.r,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        target_modules=lora.targets or "all-linear",
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
    )
    return peft.get_peft_model(model, config)


def network_of(model: Any) -> Any:
    """The transformers model, with any adapters in place inside it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model
