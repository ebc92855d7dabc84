"""Templating and generation, the same for training data, evaluation and serving.

This file is copied into every registered version, so it imports nothing from tuneloop.
"""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from string import Formatter
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig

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

    def __post_init__(self) -> None:
        if min(self.max_new_tokens, self.num_beams, self.batch_size) < 1:
            raise ValueError("max_new_tokens, num_beams and batch_size must each be at least 1.")
        if not (self.temperature >= 0 and 0 < self.top_p <= 1):
            raise ValueError("temperature must be at least 0, and top_p above 0 and at most 1.")


@dataclass(frozen=True)
class Generation:
    text: str
    tokens: int
    """How many were generated, the stop token included."""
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

    def response(self, ids: list[int]) -> str:
        text = self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return str(text).replace(self.spec.line_break, "\n")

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


def auto_class(encoder_decoder: bool) -> Any:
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


class Generator:
    """A model, ready to answer raw inputs."""

    def __init__(self, network: Any, prompter: Prompter) -> None:
        self.network = network.eval()
        self.prompter = prompter
        self.context = getattr(network.config, "max_position_embeddings", None) or math.inf
        network.generation_config = generation_config(network, prompter.stop_ids, prompter.tokenizer.pad_token_id)
        # On a strided slice, such as the last position of each row, the head is many times slower.
        network.get_output_embeddings().register_forward_pre_hook(lambda _, args: (args[0].contiguous(),))

    @classmethod
    def load(cls, folder: Path) -> "Generator":
        """An exported model, on a GPU if there is one."""
        spec, device = Spec.read(folder), torch.device("cuda" if torch.cuda.is_available() else "cpu")
        trust = {"trust_remote_code": spec.trust_remote_code}
        network = auto_class(spec.encoder_decoder).from_pretrained(folder, dtype=serving_dtype(device), **trust)
        return cls(network.to(device), Prompter(spec, AutoTokenizer.from_pretrained(folder, **trust)))

    def generate(self, inputs: Sequence[Input], decoding: Decoding) -> list[Generation]:
        return self.complete([self.prompter.ids(raw) for raw in inputs], decoding)

    def complete(
        self, prompts: Sequence[list[int]], decoding: Decoding, progress: Callable[[int], None] | None = None
    ) -> list[Generation]:
        """Generate for each prompt. Batches hold prompts of like length; the results keep the given order."""
        results: dict[int, Generation] = {}
        for rows, room in self._batches(prompts, decoding):
            results.update(zip(rows, self._complete([prompts[row] for row in rows], room, decoding), strict=True))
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

    @torch.no_grad()
    def _complete(self, prompts: list[list[int]], room: int, decoding: Decoding) -> Iterator[Generation]:
        encoder_decoder, width = self.prompter.spec.encoder_decoder, max(map(len, prompts))
        ids = torch.full((len(prompts), width), self.network.generation_config.pad_token_id)
        mask = torch.zeros_like(ids)
        for row, prompt in enumerate(prompts):
            span = slice(len(prompt)) if encoder_decoder else slice(width - len(prompt), width)
            ids[row, span], mask[row, span] = torch.tensor(prompt), 1
        sampling = {"do_sample": True, "temperature": decoding.temperature, "top_p": decoding.top_p, "top_k": 0}
        sequences = self.network.generate(
            input_ids=ids.to(self.network.device),
            attention_mask=mask.to(self.network.device),
            max_new_tokens=room,
            num_beams=decoding.num_beams,
            use_cache=True,
            **(sampling if decoding.temperature else {"do_sample": False}),
        )
        for tokens in sequences[:, 1 if encoder_decoder else width :].tolist():
            end = next((at for at, token in enumerate(tokens) if token in self.prompter.stop_ids), None)
            text = self.prompter.response(tokens[:end])
            yield Generation(text, len(tokens) if end is None else end + 1, stopped=end is not None)
