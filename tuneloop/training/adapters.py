"""LoRA's forward pass, without PEFT's casts and copies."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def _forward(layer: Any, name: str, inputs: Tensor) -> Tensor:
    """The update is added as it is multiplied out. PEFT takes the input to 32 bits, and autocast takes it back."""
    flat = inputs.reshape(-1, inputs.shape[-1])
    outputs = layer.base_layer(flat)
    dropped = layer.lora_dropout[name](flat).to(outputs.dtype)
    down, up = (part[name].weight.to(outputs.dtype) for part in (layer.lora_A, layer.lora_B))
    low = nn.functional.linear(dropped, down) * layer.scaling[name]
    outputs = outputs.addmm_(low, up.T) if type(layer.base_layer) is nn.Linear else torch.addmm(outputs, low, up.T)
    return torch.as_tensor(outputs.view(*inputs.shape[:-1], -1))


def quicken_adapters(network: nn.Module) -> None:
    for layer in network.modules():
        for name in getattr(layer, "lora_A", ()):
            layer.forward = partial(_forward, layer, name)
