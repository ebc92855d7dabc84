"""The fast losses against transformers' own, one example at a time."""

from random import Random

import pytest
import torch

from tests.support.models import network
from tuneloop.data.example import IGNORED, Example
from tuneloop.recipes.objectives.causal import PACKABLE, CausalObjective
from tuneloop.recipes.objectives.seq2seq import Seq2SeqObjective


def examples(encoder_decoder):
    random = Random(0)
    for prompt, response in [(3, 20), (17, 1), (1, 4), (9, 9)]:
        ids, labels = (random.choices(range(4, 800), k=count) for count in (prompt, response))
        yield Example(ids, labels) if encoder_decoder else Example(ids + labels, [IGNORED] * prompt + labels)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", [*sorted(PACKABLE), "gemma2", "gpt_neo", "t5", "bart"])
def test_loss_and_gradients_equal_the_plain_ones(kind, checkpointing):
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0} if kind == "gpt2" else {}
    plain, fast = (network(kind, initializer_range=0.2, **no_dropout).train() for _ in range(2))
    if checkpointing:
        fast.gradient_checkpointing_enable({"use_reentrant": False})
    objective = (Seq2SeqObjective if plain.config.is_encoder_decoder else CausalObjective)(fast)
    batch = list(examples(plain.config.is_encoder_decoder))
    expected = torch.stack(
        [
            plain(input_ids=torch.tensor([e.input_ids]), labels=torch.tensor([e.labels])).loss
            * sum(label != IGNORED for label in e.labels)
            for e in batch
        ]
    )
    losses = objective.losses(batch)
    expected.sum().backward()
    losses.sum().backward()
    torch.testing.assert_close(losses, expected, rtol=1e-5, atol=1e-5)
    gradients = [{name: p.grad for name, p in model.named_parameters()} for model in (fast, plain)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_nothing_is_computed_for_padding_and_logits_only_for_targets():
    model, rows = network("llama"), {}
    for name, layer in (("body", model.model.layers[0].mlp), ("head", model.lm_head)):
        layer.register_forward_hook(lambda _, __, out, name=name: rows.update({name: out.shape[:-1].numel()}))
    CausalObjective(model).losses(list(examples(False)))
    assert rows == {"body": 30 + 34 - 4, "head": 34}


def test_padding_is_announced():
    assert "gpt_neo" in CausalObjective(network("gpt_neo")).notes[0]
