"""The two halves of distillation: a teacher's likeliest tokens, and a student's weighted targets."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from wit_world.imports import training as host

from . import arguments
from .errors import invalid
from .examples import Example, checked


@dataclass(frozen=True)
class TokenScores:
    """What a model predicted for each token of a sequence. Nothing predicts the first token, so its entries are zero.

    `top_tokens[i]` lists the likeliest ids in the place of token `i`, with the likeliest first. `top_log_probs[i]`
    lists their log-probabilities.
    """

    log_probs: list[float]
    top_tokens: list[list[int]]
    top_log_probs: list[list[float]]
    details: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class SoftExample:
    """A sequence with several targets in the place of each token.

    `weights[i][j]` weighs the log-probability of `targets[i][j]` given the tokens before `tokens[i]`. Every token has
    the same number of targets, and the first token's weights are zero.
    """

    tokens: Sequence[int]
    targets: Sequence[Sequence[int]]
    weights: Sequence[Sequence[float]]

    @staticmethod
    def from_teacher(example: Example, teacher: TokenScores) -> "SoftExample":
        """Makes a teacher's top k into a student's targets. `teacher` holds the scores of `example.tokens`.

        Each token's weight is shared among its k targets in proportion to the teacher's probabilities. So the teacher's
        distribution is renormalized over its top k, and a prompt's tokens stay untrained.
        """
        example = checked("example", example, None)
        if not isinstance(teacher, TokenScores):
            raise arguments.unexpected("teacher", teacher, "one of the results of score_tokens")
        if not all(teacher.top_tokens):
            raise invalid("the teacher's scores have no top tokens; give score_tokens a top_k of at least 1")
        arguments.require_length("teacher.top_tokens", teacher.top_tokens, len(example.weights), "token of the example")

        weights = []
        for weight, log_probs in zip(example.weights, teacher.top_log_probs, strict=True):
            probabilities = [math.exp(log_prob) for log_prob in log_probs]
            mass = sum(probabilities)
            weights.append([weight * probability / mass for probability in probabilities])
        return SoftExample(example.tokens, teacher.top_tokens, weights)


def soft_batch_to_host(batch: Iterable[SoftExample]) -> list[host.SoftExample]:
    return [_flattened(f"batch[{index}]", item, index) for index, item in enumerate(arguments.items("batch", batch))]


def _flattened(place: str, example: object, index: int) -> host.SoftExample:
    """The host takes the targets of all tokens in one list, and their weights in another."""
    if not isinstance(example, SoftExample):
        raise arguments.unexpected(place, example, "a SoftExample", index)
    tokens = arguments.ids(f"{place}.tokens", example.tokens, index)
    targets = arguments.items(f"{place}.targets", example.targets, index)
    weights = arguments.items(f"{place}.weights", example.weights, index)
    arguments.require_length(f"{place}.targets", targets, len(tokens), "token", index)
    arguments.require_length(f"{place}.weights", weights, len(tokens), "token", index)

    flat = host.SoftExample(tokens, 0, [], [])
    for at in range(len(tokens)):
        ids = arguments.ids(f"{place}.targets[{at}]", targets[at], index)
        numbers = arguments.numbers(f"{place}.weights[{at}]", weights[at], index)
        if at == 0:
            flat.targets_per_token = len(ids)
        arguments.require_length(f"{place}.targets[{at}]", ids, flat.targets_per_token, "target of token 0", index)
        arguments.require_length(f"{place}.weights[{at}]", numbers, len(ids), "target", index)
        flat.targets += ids
        flat.weights += numbers
    return flat


def token_scores_from_host(scores: host.TokenScores) -> TokenScores:
    count = len(scores.log_probs)
    top_tokens = _by_token(scores.top_tokens, count)
    top_log_probs = _by_token(scores.top_log_probs, count)
    return TokenScores(scores.log_probs, top_tokens, top_log_probs, json.loads(scores.details))


def target_scores_from_host(batch: list[host.SoftExample], scores: list[host.Scores]) -> list[list[list[float]]]:
    return [_by_token(found.log_probs, len(example.tokens)) for example, found in zip(batch, scores, strict=True)]


def _by_token(flat: list[arguments.T], token_count: int) -> list[list[arguments.T]]:
    """Splits a flat list into one equal part for each token."""
    width = len(flat) // token_count
    return [flat[at * width : (at + 1) * width] for at in range(token_count)]
