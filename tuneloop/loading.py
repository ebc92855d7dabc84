"""Loads the parts of a pretrained model, and says what to do about one that does not load."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer

from tuneloop.base_model import Pretrained
from tuneloop.errors import ParamsError
from tuneloop.runtime import auto_class


def load_config(model: Pretrained) -> Any:
    with _loading(model):
        return AutoConfig.from_pretrained(model.location, **model.options, **model.overrides)


def load_tokenizer(model: Pretrained) -> Any:
    config = load_config(model)
    with _loading(model):
        tokenizer = AutoTokenizer.from_pretrained(model.location, config=config, **model.options)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ParamsError(f"{model.key}: {model.location} has no tokenizer. Save one beside the weights.")
    return tokenizer


def load_network(model: Pretrained, encoder_decoder: bool, scorer: bool = False, **options: Any) -> Any:
    network, missing = _load(model, auto_class(encoder_decoder, scorer), load_config(model), **options)
    _require_whole(model, network, missing)
    return network


def load_with_new_head(model: Pretrained, **options: Any) -> tuple[Any, list[str]]:
    """Any model as a scorer, and the layers that it had no weights for. One that is a scorer already keeps its head."""
    config = load_config(model)
    config.num_labels, config.problem_type = 1, None
    network, missing = _load(model, auto_class(False, scorer=True), config, ignore_mismatched_sizes=True, **options)
    body = f"{network.base_model_prefix}."
    _require_whole(model, network, [name for name in missing if name.startswith(body) and "pooler" not in name])
    return network, sorted({name.rpartition(".")[0] for name in missing})


def _load(model: Pretrained, kind: Any, config: Any, **options: Any) -> tuple[Any, list[str]]:
    # `auto` then means the dtype of the stored weights, which a config may misstate.
    config.dtype = None
    with _loading(model):
        network, found = kind.from_pretrained(
            model.location, config=config, output_loading_info=True, **model.options, **options
        )
    return network, sorted([*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])])


def _require_whole(model: Pretrained, network: Any, missing: list[str]) -> None:
    if missing:
        raise ParamsError(
            f"{model.key}: {model.location} lacks {len(missing)} of the weights that a {type(network).__name__} "
            f"needs, such as {missing[0]}, and they would be random. Name a model that was saved whole."
        )


@contextmanager
def _loading(model: Pretrained) -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        OSError,
        ImportError,
        AttributeError,
        TypeError,
        KeyError,
        SyntaxError,
        SafetensorError,
    ) as error:
        # An OSError from a Hub model may be a dropped download, which is worth another try.
        if isinstance(error, OSError) and model.commit:
            raise
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        if isinstance(error, SafetensorError):
            reason += ". Its weights are cut off, or are only Git LFS pointers: fetch them again."
        elif model.trust_remote_code:
            reason += " Its own code may have been written for a transformers before version 5."
        elif "trust_remote_code" in str(error):
            key = f"{model.key.rpartition('.')[0]}.trust_remote_code"
            reason = f"it needs Python code of its own. If you trust that code, set {key} to true."
        raise ParamsError(f"{model.key}: {model.location} does not load: {reason}") from error
