"""Templating, generation and scoring, the same for training data, evaluation and serving.

This file is copied into every registered version, so it imports nothing from tuneloop.
"""

import hashlib
import json
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from string import Formatter
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
)

SPEC_FILE = "tuneloop.json"
ROLES = ("system", "instruction", "input", "messages")
MARKER = "tuneloop0marker"

ALPACA = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the "
    "request.\n\n### Instruction:\n{instruction}\n\n### Response:"
)
ALPACA_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request.\n\n### Instruction:\n{instruction}\n\n"
    "### Input:\n{input}\n\n### Response:"
)
# Conversations, for a tokenizer that has no chat template of its own.
TRANSCRIPT = (
    "{{ bos_token or '' }}{% for turn in messages %}{{ turn.role | capitalize ~ ':\n' ~ turn.content }}"
    "{{ eos_token if turn.role == 'assistant' }}{{ '\n\n' }}{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt }}"
)

Messages = list[dict[str, str]]
Input = str | Mapping[str, Any] | Sequence[Mapping[str, str]]


@dataclass(frozen=True)
class Spec:
    """How a model expects its inputs. Stored beside the weights."""

    recipe: str
    encoder_decoder: bool
    template: str
    """`alpaca`, `chat`, `transcript`, `plain`, or a format string."""
    max_length: int
    prefix: str = ""
    text_role: str = "input"
    """The role that a bare string fills."""
    instruction: str = ""
    """For an input that comes without one."""
    cuts_input: bool = False
    """Whether the `input` field is shortened until the prompt fits `max_length`."""
    line_break: str = "\n"
    """What stands for a new line in a response."""
    trust_remote_code: bool = False
    """Whether the model was trained with code of its own, which is then saved beside its weights."""
    scorer: bool = False
    """Whether it gives a number for a prompt and a response, rather than text."""
    format: int = 1

    @classmethod
    def read(cls, folder: Path) -> "Spec":
        fields = json.loads((folder / SPEC_FILE).read_bytes())
        if fields["format"] > cls.format:
            raise ValueError(f"{folder} was made by a later tuneloop. Upgrade tuneloop.")
        return cls(**fields)

    def write(self, folder: Path) -> None:
        (folder / SPEC_FILE).write_text(json.dumps(asdict(self), indent=2) + "\n")


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int = 128
    num_beams: int = 1
    temperature: float = 0.0
    """0 picks the likeliest token; above that, tokens are sampled."""
    top_p: float = 1.0
    batch_size: int = 16
    seed: int | None = None
    """With one, a prompt's sample is the same each time, whatever shares its batch."""

    def __post_init__(self) -> None:
        if min(self.max_new_tokens, self.num_beams, self.batch_size) < 1:
            raise ValueError("max_new_tokens, num_beams and batch_size must each be at least 1.")
        if not (self.temperature >= 0 and 0 < self.top_p <= 1):
            raise ValueError("temperature must be at least 0, and top_p above 0 and at most 1.")
        if self.temperature and self.num_beams > 1:
            raise ValueError("Sampled outputs have no beams. Set num_beams to 1, or temperature to 0.")


@dataclass(frozen=True)
class Generation:
    text: str
    ids: list[int]
    """With the stop token, if one came."""
    stopped: bool


class Prompter:
    """Turns a raw input into the ids that the model is fed."""

    def __init__(self, spec: Spec, tokenizer: Any) -> None:
        self.spec = spec
        self.tokenizer = tokenizer
        self.conversational = spec.template in ("chat", "transcript")

    def ids(self, raw: Input) -> list[int]:
        return self.fit(raw)[0]

    def fit(self, raw: Input) -> tuple[list[int], bool]:
        """The ids, and whether the input was cut to get them."""
        fields, limit = self._fields(raw), self.spec.max_length
        ids = self._ids(fields)
        cut = len(ids) > limit and (self.spec.cuts_input or self.spec.encoder_decoder)
        while self.spec.cuts_input and len(ids) > limit:
            text = fields.get("input", "").lstrip()
            spans = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
            if len(spans) <= len(ids) - limit:
                raise ValueError(f"The prompt leaves no room for the input within data.max_length, {limit} tokens.")
            fields["input"] = text[: min(spans[limit - len(ids)][0], len(text) - 1)]
            ids = self._ids(fields)
        if len(ids) > limit and self.spec.encoder_decoder:
            ids = list(self.tokenizer(self.text(fields), truncation=True, max_length=limit).input_ids)
        return ids, cut

    def _ids(self, raw: Input) -> list[int]:
        text = self.text(raw)
        if self.spec.encoder_decoder:
            return list(self.tokenizer(text, verbose=False).input_ids)
        ids = self.tokenize(text)
        if self.conversational or ids[:1] == self._bos:
            return ids
        return self._bos + ids

    def tokenize(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def generation(self, ids: list[int]) -> Generation:
        """What was generated, up to its first stop token."""
        end = next((at for at, token in enumerate(ids) if token in self.stop_ids), None)
        text = self.decode(ids[:end]).replace(self.spec.line_break, "\n")
        return Generation(text, ids if end is None else ids[: end + 1], stopped=end is not None)

    def exchange(self, raw: Input | None, response: str, limit: int) -> tuple[list[int], bool]:
        """The ids that a scorer reads, and whether they were cut to `limit`.

        The prompt gives way first, from its start, until it has only half of the room.
        """
        opening = [] if self.conversational and raw is not None else self._frame[0]
        prompt, answer = self.tokenize(self.text(raw)) if raw is not None else [], self.tokenize(response)
        room = limit - len(opening) - len(self.closing)
        kept = min(len(prompt), max(room - len(answer), room // 2))
        ids = [*opening, *prompt[len(prompt) - kept :], *answer[: room - kept], *self.closing]
        return ids, len(prompt) + len(answer) > room

    def text(self, raw: Input) -> str:
        if self.conversational:
            return self.render(self.messages(raw))
        fields = self._fields(raw)
        if "messages" in fields:
            fields = self._single_turn(fields["messages"])
        system, instruction, context = (fields.get(role, "") for role in ("system", "instruction", "input"))
        prefix = self.spec.prefix
        match self.spec.template:
            case "plain":
                text = _paragraphs(system, prefix + _paragraphs(instruction, context))
                # A causal model needs a sign that the prompt is over.
                return text if self.spec.encoder_decoder or text[-1].isspace() else text + "\n"
            case "alpaca":
                form = ALPACA_WITH_INPUT if instruction and context else ALPACA
                return _paragraphs(system, form.format(instruction=prefix + (instruction or context), input=context))
        if unused := fields.keys() - {name for _, name, _, _ in Formatter().parse(self.spec.template)}:
            raise ValueError(
                f"The template has no {{{min(unused)}}}, so that text would be lost. Add it, or leave it out."
            )
        return prefix + self.spec.template.format(system=system, instruction=instruction, input=context)

    def messages(self, raw: Input) -> Messages:
        fields = self._fields(raw)
        request = _paragraphs(fields.get("instruction", ""), fields.get("input", ""))
        turns = [dict(turn) for turn in fields.get("messages", [])]
        if request:
            turns.append({"role": "user", "content": request})
        if "system" in fields:
            turns.insert(0, {"role": "system", "content": fields["system"]})
        if first := next((turn for turn in turns if turn["role"] == "user"), None):
            first["content"] = self.spec.prefix + first["content"]
        return turns

    def render(self, messages: Messages, ask: bool = True) -> str:
        template = TRANSCRIPT if self.spec.template == "transcript" else None
        try:
            text = self.tokenizer.apply_chat_template(
                messages, chat_template=template, add_generation_prompt=ask, tokenize=False
            )
        except TemplateError as error:
            raise ValueError(f"The model's chat template refuses this conversation: {error}") from error
        return str(text)

    @cached_property
    def end_of_turn(self) -> int:
        """The token that ends a response: the one that the chat template puts there, or else EOS."""
        if self.conversational:
            turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": MARKER}]
            for token in self.tokenize(self.render(turns, ask=False).partition(MARKER)[2]):
                if token in self.tokenizer.added_tokens_decoder and self.tokenizer.decode([token]).strip():
                    return token
        if self.tokenizer.eos_token_id is None:
            raise ValueError("The tokenizer has no end-of-sequence token, so a response could never stop.")
        return int(self.tokenizer.eos_token_id)

    @cached_property
    def stop_ids(self) -> list[int]:
        return sorted({self.end_of_turn, self.tokenizer.eos_token_id} - {None})

    @cached_property
    def vocabulary(self) -> str:
        """A hash that is equal for two tokenizers when their ids mean the same."""
        return hashlib.sha256(json.dumps(sorted(self.tokenizer.get_vocab().items())).encode()).hexdigest()

    @cached_property
    def closing(self) -> list[int]:
        """What ends a text that is scored."""
        return self._frame[1] or [self.end_of_turn]

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before a text, and after it."""
        ids, bare = self.tokenizer("a").input_ids, self.tokenize("a")
        start = ids.index(bare[0])
        return ids[:start], ids[start + len(bare) :]

    @cached_property
    def _bos(self) -> list[int]:
        """What the tokenizer itself would put first."""
        bos = self.tokenizer.bos_token_id
        return [bos] if self.tokenizer("a").input_ids[0] == bos else []

    def _fields(self, raw: Input) -> dict[str, Any]:
        """The input by role, without its blanks."""
        if not isinstance(raw, Mapping):
            raw = {self.spec.text_role if isinstance(raw, str) else "messages": raw}
        if unknown := [key for key in raw if key not in ROLES]:
            raise ValueError(f"Unknown input keys {unknown}. The roles are: {', '.join(ROLES)}.")
        fields = {role: _checked(role, value) for role, value in raw.items() if not _blank(value)}
        if not fields.keys() - {"system"}:
            raise ValueError("An input is empty.")
        if self.spec.instruction and "input" in fields:
            fields.setdefault("instruction", self.spec.instruction)
        return fields

    def _single_turn(self, messages: Messages) -> dict[str, str]:
        if [turn["role"] for turn in messages] not in (["user"], ["system", "user"]):
            raise ValueError("This model was not trained on conversations: send it one user message.")
        return {self.spec.text_role if t["role"] == "user" else "system": t["content"] for t in messages}


def _blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _checked(role: str, value: Any) -> Any:
    if role != "messages":
        if not isinstance(value, str):
            raise ValueError(f"{role} must be a string, not {type(value).__name__}.")
        return value
    try:
        if turns := [{"role": turn["role"] + "", "content": turn["content"] + ""} for turn in value]:
            return turns
    except (TypeError, KeyError, IndexError):
        pass
    raise ValueError("An input is a string, a dictionary by role, or a list of {role, content} messages.")


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def auto_class(encoder_decoder: bool, scorer: bool = False) -> Any:
    if scorer:
        return AutoModelForSequenceClassification
    return AutoModelForSeq2SeqLM if encoder_decoder else AutoModelForCausalLM


def serving_dtype(device: torch.device) -> Any:
    """As stored, except on a CPU, where 16 bits are seldom faster."""
    return torch.float32 if device.type == "cpu" else "auto"


def generation_config(network: Any, stop_ids: list[int], pad_id: int | None) -> Any:
    """Token ids alone: a base model's own penalties and forced lengths were tuned for another task."""
    # A pad token may have been added to the tokenizer alone.
    embeddings = network.get_input_embeddings().weight.shape[0]
    return GenerationConfig(
        bos_token_id=network.generation_config.bos_token_id,
        decoder_start_token_id=network.generation_config.decoder_start_token_id,
        eos_token_id=stop_ids,
        pad_token_id=pad_id if pad_id in range(embeddings) else stop_ids[0],
    )


class Sampler:
    """Draws each row's next token from the model's own distribution, and leaves `generate` no other choice.

    Each row has random numbers of its own. Searching a cumulative sum is also many times faster than `multinomial`.
    """

    def __init__(self, prompts: Sequence[list[int]], decoding: Decoding) -> None:
        self.decoding, seed = decoding, decoding.seed
        self.sources = [random.Random(None if seed is None else f"{seed} {prompt}") for prompt in prompts]

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        """logits: (rows, vocabulary)."""
        odds, order = (logits / self.decoding.temperature).softmax(-1), None
        if self.decoding.top_p < 1:
            odds, order = odds.sort(descending=True)
            odds = odds.masked_fill(odds.cumsum(-1) - odds >= self.decoding.top_p, 0)
        bounds = odds.cumsum(-1)
        draws = bounds.new_tensor([[1 - source.random()] for source in self.sources]) * bounds[:, -1:]
        drawn = torch.searchsorted(bounds, draws).clamp(max=bounds.shape[1] - 1)
        return torch.full_like(logits, -math.inf).scatter(1, drawn if order is None else order.gather(1, drawn), 0)


@torch.no_grad()
def continuations(network: Any, prompts: Sequence[list[int]], decoding: Decoding, **options: Any) -> list[list[int]]:
    """The new tokens of one batch. A row that has stopped is padded."""
    encoder_decoder, width = network.config.is_encoder_decoder, max(map(len, prompts))
    ids = torch.full((len(prompts), width), network.generation_config.pad_token_id)
    mask = torch.zeros_like(ids)
    for row, prompt in enumerate(prompts):
        span = slice(len(prompt)) if encoder_decoder else slice(width - len(prompt), width)
        ids[row, span], mask[row, span] = torch.tensor(prompt), 1
    # On a strided slice, such as the last position of each row, the head is many times slower.
    with network.get_output_embeddings().register_forward_pre_hook(lambda _, args: (args[0].contiguous(),)):
        sequences = network.generate(
            input_ids=ids.to(network.device),
            attention_mask=mask.to(network.device),
            max_new_tokens=decoding.max_new_tokens,
            num_beams=decoding.num_beams,
            use_cache=True,
            do_sample=False,
            logits_processor=[Sampler(prompts, decoding)] if decoding.temperature else None,
            **options,
        )
    return list(sequences[:, 1 if encoder_decoder else width :].tolist())


def class_logits(network: Any, rows: Sequence[list[int]], device: torch.device) -> Tensor:
    """A classifier's outputs for one batch: (rows, labels).

    A causal one finds a row's end by its pad id, which is often EOS too, or missing. So it is lent an id that ends no
    row, and reads the last real token.
    """
    config, width = network.config.get_text_config(), max(map(len, rows))
    own, ends = config.pad_token_id, {row[-1] for row in rows}
    pad = next(token for token in (own, *range(len(rows) + 1)) if token is not None and token not in ends)
    ids = torch.tensor([[*row, *[pad] * (width - len(row))] for row in rows], device=device)
    mask = torch.tensor([[at < len(row) for at in range(width)] for row in rows], device=device).long()
    config.pad_token_id = pad
    try:
        return torch.as_tensor(network(input_ids=ids, attention_mask=mask).logits).float()
    finally:
        config.pad_token_id = own


@torch.no_grad()
def classify(network: Any, rows: Sequence[list[int]], batch_size: int) -> list[list[float]]:
    """Each row's logits. Batches hold rows of like length; the results keep the given order."""
    order = sorted(range(len(rows)), key=lambda at: -len(rows[at]))
    found: dict[int, list[float]] = {}
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        found.update(
            zip(batch, class_logits(network, [rows[at] for at in batch], network.device).tolist(), strict=True)
        )
    return [found[at] for at in range(len(rows))]


def longest_input(network: Any, tokenizer: Any) -> int:
    return int(min(getattr(network.config, "max_position_embeddings", None) or math.inf, tokenizer.model_max_length))


def load(folder: Path) -> "Generator | Scorer":
    """An exported model, on a GPU if there is one."""
    spec, device = Spec.read(folder), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    trust = {"trust_remote_code": spec.trust_remote_code}
    network = auto_class(spec.encoder_decoder, spec.scorer).from_pretrained(
        folder, dtype=serving_dtype(device), **trust
    )
    prompter = Prompter(spec, AutoTokenizer.from_pretrained(folder, **trust))
    return (Scorer if spec.scorer else Generator)(network.to(device), prompter)


class Scorer:
    """A reward model, ready to score raw inputs."""

    def __init__(self, network: Any, prompter: Prompter) -> None:
        self.network, self.prompter = network.eval(), prompter
        self.context = longest_input(network, prompter.tokenizer)

    def predict(self, inputs: Sequence[Input], batch_size: int = 16) -> list[float]:
        """An input is a dictionary with an `output`, messages that end with the answer, or a text to read as it is."""
        if batch_size < 1:
            raise ValueError("batch_size must be at least 1.")
        return self.score([self._split(raw) for raw in inputs], batch_size)

    def score(self, exchanges: Sequence[tuple[Input | None, str]], batch_size: int) -> list[float]:
        rows = [self.prompter.exchange(raw, response, self.context)[0] for raw, response in exchanges]
        return [score for [score] in classify(self.network, rows, batch_size)]

    @staticmethod
    def _split(raw: Input) -> tuple[Input | None, str]:
        if isinstance(raw, str):
            return None, raw
        fields = dict(raw) if isinstance(raw, Mapping) else {"messages": raw}
        if isinstance(response := fields.pop("output", None), str):
            return fields, response
        turns = [] if _blank(fields.get("messages")) else _checked("messages", fields["messages"])
        if len(turns) < 2 or turns[-1]["role"] != "assistant":
            raise ValueError("There is no response to score. Give it as `output`, or as the assistant's last message.")
        return fields | {"messages": turns[:-1]}, turns[-1]["content"]


class Generator:
    """A model, ready to answer raw inputs."""

    def __init__(self, network: Any, prompter: Prompter) -> None:
        self.network = network.eval()
        self.prompter = prompter
        self.context = getattr(network.config, "max_position_embeddings", None) or math.inf
        network.generation_config = generation_config(network, prompter.stop_ids, prompter.tokenizer.pad_token_id)

    def predict(self, inputs: Sequence[Input], **decoding: Any) -> list[str]:
        return [answer.text for answer in self.generate(inputs, Decoding(**decoding))]

    def generate(self, inputs: Sequence[Input], decoding: Decoding) -> list[Generation]:
        return self.complete([self.prompter.ids(raw) for raw in inputs], decoding)

    def complete(
        self, prompts: Sequence[list[int]], decoding: Decoding, progress: Callable[[int], None] | None = None
    ) -> list[Generation]:
        """Generate for each prompt. Batches hold prompts of like length; the results keep the given order."""
        results: dict[int, Generation] = {}
        for rows, room in self._batches(prompts, decoding):
            made = continuations(self.network, [prompts[row] for row in rows], replace(decoding, max_new_tokens=room))
            results.update(zip(rows, map(self.prompter.generation, made), strict=True))
            if progress:
                progress(len(results))
        return [results[row] for row in range(len(prompts))]

    def _batches(self, prompts: Sequence[list[int]], decoding: Decoding) -> Iterator[tuple[list[int], int]]:
        """Rows share a batch only when they have room for as many tokens, so batching changes no output."""

        def room(row: int) -> int:
            used = 1 if self.prompter.spec.encoder_decoder else len(prompts[row])
            if used >= self.context:
                raise ValueError(f"An input has {used} tokens, and the model holds {self.context}. Shorten it.")
            return int(min(decoding.max_new_tokens, self.context - used))

        longest_first = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
        for tokens, group in groupby(longest_first, room):
            rows = list(group)
            for start in range(0, len(rows), decoding.batch_size):
                yield rows[start : start + decoding.batch_size], tokens
