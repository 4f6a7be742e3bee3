"""Losses that add their gradient to the trainer's pending one. Follow them with `trainer.optim_step`.

Each passes its negated derivative with respect to the log-probabilities as the weights of `forward_backward`.
"""

import math
from collections.abc import Iterable, Sequence, Sized
from typing import NamedTuple, TypeAlias

from . import arguments
from .errors import invalid
from .examples import Example, checked, checked_batch
from .trainer import Policy, Trainer

Pair: TypeAlias = tuple[Example, Example | None]
"""(chosen, rejected). The type admits `(row, row.rejected)`, but None is refused."""

# `math.exp` raises past 709.
_LARGEST_EXPONENT = 700.0


class Dpo(NamedTuple):
    loss: float
    accuracy: float
    """The share of pairs whose margin is above their reference."""


def cross_entropy(trainer: Trainer, batch: Iterable[Example]) -> float:
    """-Σ w·logp / Σ w, over the whole batch."""
    batch = checked_batch(batch)
    total = _total_weight(batch)
    scores = trainer.forward_backward(_scaled(example, 1 / total) for example in batch)
    return -sum(map(_score, batch, scores)) / total


def margins(trainer: Trainer, pairs: Iterable[Pair], policy: Policy = "current") -> list[float]:
    """For each pair, Σ w·logp of the chosen minus that of the rejected. Adds no gradient."""
    # A call for each side, so that the index in an error is the pair's.
    chosen, rejected = (map(_score, side, trainer.log_probs(side, policy=policy)) for side in _sides(pairs))
    return [better - worse for better, worse in zip(chosen, rejected, strict=True)]


def dpo(
    trainer: Trainer, pairs: Iterable[Pair], reference_margins: Iterable[float] | None = None, beta: float = 0.1
) -> Dpo:
    """The mean of -log σ(β·(margin - reference)). The reference defaults to the margins under policy `initial`."""
    pairs, beta = arguments.items("pairs", pairs), arguments.finite("beta", beta)
    if reference_margins is None:
        reference_margins = margins(trainer, pairs, "initial")
    references = arguments.numbers("reference_margins", reference_margins)
    _require_length("reference_margins", references, len(pairs), "pair")
    gains = [margin - reference for margin, reference in zip(margins(trainer, pairs), references, strict=True)]

    batch = []
    for chosen, rejected, gain in zip(*_sides(pairs), gains, strict=True):
        slope = beta * math.exp(-_softplus(beta * gain)) / len(pairs)  # β·σ(-β·gain) / n
        batch += [_scaled(chosen, slope), _scaled(rejected, -slope)]
    trainer.forward_backward(batch)
    loss = sum(_softplus(-beta * gain) for gain in gains) / len(pairs)
    return Dpo(loss, accuracy=sum(gain > 0 for gain in gains) / len(pairs))


def clipped_policy_gradient(
    trainer: Trainer,
    batch: Iterable[Example],
    old_log_probs: Iterable[Iterable[float]],
    advantages: Iterable[float],
    clip: float = 0.2,
) -> float:
    """The weighted mean of -min(r·A, clamp(r, 1 - clip, 1 + clip)·A), where r = exp(logp - old).

    Each example has one advantage, and an old log-probability for each token whose weight is not zero, as in
    `Completion.log_probs`.
    """
    batch, old_log_probs = checked_batch(batch), arguments.items("old_log_probs", old_log_probs)
    advantages = [
        arguments.finite(f"advantages[{index}]", advantage, index)
        for index, advantage in enumerate(arguments.items("advantages", advantages))
    ]
    _require_length("old_log_probs", old_log_probs, len(batch), "example")
    _require_length("advantages", advantages, len(batch), "example")
    if arguments.finite("clip", clip) < 0:
        raise arguments.unexpected("clip", clip, "at least 0")

    total, loss, derivatives = _total_weight(batch), 0.0, []
    for index, (example, scores) in enumerate(zip(batch, trainer.log_probs(batch), strict=True)):
        trained = [at for at, weight in enumerate(example.weights) if weight]
        olds = arguments.numbers(f"old_log_probs[{index}]", old_log_probs[index], index)
        _require_length(f"old_log_probs[{index}]", olds, len(trained), "weighted token", index)
        weights = [0.0] * len(scores)
        for at, old in zip(trained, olds, strict=True):
            ratio = math.exp(min(scores[at] - old, _LARGEST_EXPONENT))
            free, clipped = ratio * advantages[index], min(max(ratio, 1 - clip), 1 + clip) * advantages[index]
            share = example.weights[at] / total
            loss -= share * min(free, clipped)
            weights[at] = share * free if free <= clipped else 0.0
        derivatives.append(Example(example.tokens, weights))
    trainer.forward_backward(derivatives)
    return loss


def _sides(pairs: Iterable[Pair]) -> tuple[list[Example], list[Example]]:
    chosen, rejected = [], []
    for index, pair in enumerate(arguments.items("pairs", pairs)):
        if not isinstance(pair, Sequence) or len(pair) != 2:
            raise arguments.unexpected(f"pairs[{index}]", pair, "(chosen, rejected)", index)
        chosen.append(checked(f"pairs[{index}][0]", pair[0], index))
        rejected.append(checked(f"pairs[{index}][1]", pair[1], index))
    return chosen, rejected


def _require_length(place: str, values: Sized, expected: int, each: str, index: int | None = None) -> None:
    if len(values) != expected:
        raise invalid(f"{place} has {len(values)} items; expected {expected}, one for each {each}", index)


def _total_weight(batch: list[Example]) -> float:
    total = sum(sum(example.weights) for example in batch)
    if total == 0:
        raise invalid("the weights of the batch add up to 0; expected at least one token to train")
    return total


def _scaled(example: Example, factor: float) -> Example:
    return Example(example.tokens, [weight * factor for weight in example.weights])


def _score(example: Example, log_probs: list[float]) -> float:
    return sum(weight * log_prob for weight, log_prob in zip(example.weights, log_probs, strict=True))


def _softplus(x: float) -> float:
    """log(1 + eˣ), which is -log σ(-x), without overflow."""
    return max(x, 0.0) + math.log1p(math.exp(-abs(x)))
