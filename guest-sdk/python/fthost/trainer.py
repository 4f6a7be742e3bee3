"""The steps of training, for loops and losses that the experiment writes itself."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self, TypeAlias

from wit_world.imports import training as host

from . import arguments
from .config import Config
from .errors import call
from .examples import Example, Row, from_host, to_host
from .handle import Handle

Policy: TypeAlias = Literal["current", "initial", "base"]
"""`initial` is the adapter as it was opened, and `base` is no adapter."""

_ALL_ROWS = 2**32 - 1


@dataclass(frozen=True)
class TrainerInfo:
    """`rows` counts those of each split, `limits` are those of one call, and `details` is all that the host said."""

    step: int
    cutoff_len: int
    vocab_size: int
    bos_token_id: int | None
    stop_token_ids: list[int]
    rows: dict[str, int]
    planned_bytes: int
    device: str
    trainable: bool
    limits: dict[str, int]
    details: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Completion:
    """`tokens` includes the stop token, and `text` does not. `finish_reason` is `stop` or `length`.

    `log_probs` are the model's own, before temperature, `top_k` and `top_p`.
    """

    tokens: list[int]
    text: str
    log_probs: list[float]
    finish_reason: str
    details: dict[str, Any] = field(repr=False)


class Trainer(Handle[host.Trainer]):
    """A model, its adapter and its optimizer state. A call that raises `InvalidError` changes nothing."""

    @classmethod
    def open(cls, config: Config) -> Self:
        """Reserves memory for sequences up to `cutoff_len`; no later call takes more. The config needs no dataset."""
        return cls(call(host.Trainer.open, arguments.json_object("config", config)))

    def info(self) -> TrainerInfo:
        found = json.loads(self._live.info())
        known = {key.name: found[key.name] for key in fields(TrainerInfo) if key.name != "details"}
        return TrainerInfo(**known, details=found)

    def reset(self, config: Config) -> None:
        """Starts again with a new adapter, seed and dataset. The model must be the same, and the memory suffice."""
        call(self._live.reset, arguments.json_object("config", config))

    def encode(self, text: str) -> list[int]:
        """Adds no special token, and never truncates."""
        return call(self._live.encode, arguments.text("text", text))

    def decode(self, tokens: Iterable[int]) -> str:
        """Spells out special tokens."""
        return call(self._live.decode, arguments.ids("tokens", tokens))

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] | None = None
    ) -> Row:
        """Applies the template to OpenAI's `messages` and `tools`. A chat that ends with the user is a prompt."""
        chat = {"messages": messages} | ({"tools": tools} if tools else {})
        return from_host(call(self._live.encode_chat, arguments.json_object("chat", chat)))

    def examples(
        self, split: Literal["train", "eval"] = "train", start: int = 0, count: int | None = None
    ) -> list[Row]:
        """Rows of the config's dataset in file order: `count` at most, or all the rest."""
        start = arguments.unsigned("start", start, 64)
        count = _ALL_ROWS if count is None else arguments.unsigned("count", count, 32)
        return [from_host(row) for row in call(self._live.examples, arguments.text("split", split), start, count)]

    def log_probs(
        self, batch: Iterable[Example], temperature: float = 1.0, policy: Policy = "current"
    ) -> list[list[float]]:
        """One for each token of each example, and zero where the weight is zero. Dropout is off."""
        options = _options(temperature=temperature, policy=policy)
        return [scores.log_probs for scores in call(self._live.log_probs, to_host(batch), options)]

    def forward_backward(self, batch: Iterable[Example], temperature: float = 1.0) -> list[list[float]]:
        """Scores the batch like `log_probs`, and adds the gradient of -Σ weight·log_prob to the pending one.

        Weights may be negative, so any loss over log-probabilities can be trained by passing its negated derivative.
        """
        options = _options(temperature=temperature)
        return [scores.log_probs for scores in call(self._live.forward_backward, to_host(batch), options)]

    def optim_step(
        self,
        learning_rate: float,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 1.0,
    ) -> float:
        """Applies the pending gradient with AdamW, clears it, and returns its norm before clipping."""
        settings = host.Adamw(
            arguments.finite("learning_rate", learning_rate),
            arguments.finite("beta1", beta1),
            arguments.finite("beta2", beta2),
            arguments.finite("epsilon", epsilon),
            arguments.finite("weight_decay", weight_decay),
            None if max_grad_norm is None else arguments.finite("max_grad_norm", max_grad_norm),
        )
        return call(self._live.optim_step, settings)

    def discard_gradient(self) -> None:
        self._live.discard_gradient()

    def sample(
        self,
        prompts: Iterable[Iterable[int]],
        *,
        max_new_tokens: int | None = None,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        policy: Policy = "current",
        stop: Sequence[str | int] | None = None,
    ) -> list[Completion]:
        """One completion per prompt. Temperature zero is greedy. Texts or ids in `stop` replace the template's."""
        listed = arguments.items("prompts", prompts)
        ids = [arguments.ids(f"prompts[{index}]", prompt, index) for index, prompt in enumerate(listed)]
        options = _options(
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            policy=policy,
            stop=[stop] if isinstance(stop, str) else stop,
        )
        return [
            Completion(found.tokens, found.text, found.log_probs, found.finish_reason, json.loads(found.details))
            for found in call(self._live.sample, ids, options)
        ]

    def log(self, figures: Mapping[str, float]) -> None:
        """Adds numbers to the log, progress display and plots of `output_dir`."""
        call(self._live.log, arguments.json_object("figures", figures))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a PEFT adapter with its optimizer state, all or nothing."""
        call(self._live.save, arguments.path("folder", folder))

    def load(self, folder: str | os.PathLike[str]) -> None:
        call(self._live.load, arguments.path("folder", folder))


def _options(**options: object) -> str:
    return arguments.json_object("options", options)
