"""Sequences of weighted tokens, and their passage to and from the host."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from wit_world.imports import training as host

from . import arguments


@dataclass(frozen=True)
class Example:
    """`weights[i]` weighs the log-probability of `tokens[i]` given the tokens before it. `weights[0]` is zero."""

    tokens: Sequence[int]
    weights: Sequence[float]

    @staticmethod
    def from_completion(prompt: Iterable[int], completion: Iterable[int]) -> "Example":
        """The prompt's tokens weigh zero, and the completion's one."""
        prompt, completion = arguments.items("prompt", prompt), arguments.items("completion", completion)
        return Example(prompt + completion, [0.0] * len(prompt) + [1.0] * len(completion))


@dataclass(frozen=True)
class Row(Example):
    """An example that the host encoded. In a `ranking` dataset it is the chosen reply, and `rejected` the other.

    In a dataset for KTO, `label` says whether the reply is desirable.
    """

    truncated: bool = False
    columns: dict[str, Any] = field(default_factory=dict)
    rejected: Example | None = None
    label: bool | None = None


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


def checked(place: str, example: object, index: int | None) -> Example:
    if not isinstance(example, Example):
        raise arguments.unexpected(place, example, "an Example", index)
    tokens = arguments.ids(f"{place}.tokens", example.tokens, index)
    return Example(tokens, arguments.numbers(f"{place}.weights", example.weights, index))


def checked_batch(batch: Iterable[Example]) -> list[Example]:
    return [checked(f"batch[{index}]", item, index) for index, item in enumerate(arguments.items("batch", batch))]


def to_host(batch: Iterable[Example]) -> list[host.Example]:
    return [host.Example(list(example.tokens), list(example.weights)) for example in checked_batch(batch)]


def from_host(row: host.Row) -> Row:
    details = json.loads(row.details)
    other = details.get("rejected")
    rejected = Example(other["tokens"], other["weights"]) if other else None
    columns = details.get("columns", {})
    return Row(row.example.tokens, row.example.weights, details["truncated"], columns, rejected, details.get("label"))
