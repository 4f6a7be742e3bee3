"""Losses that add their gradient to the trainer's pending one. Follow them with `trainer.optim_step`.

Any other loss can pass its negated derivative with respect to the log-probabilities as the weights of
`forward_backward`. `Trainer.dpo` and `Trainer.policy_gradient` have more options than the functions here.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from wit_world.imports import training as host

from . import arguments
from .distillation import SoftExample, soft_batch_to_host
from .errors import InvalidError, invalid
from .examples import Example, checked_batch
from .objectives import LossReport, Rollout, sides
from .objectives import Pair as Pair
from .trainer import Policy, Trainer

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


def soft_cross_entropy(trainer: Trainer, batch: Iterable[SoftExample]) -> float:
    """Works like `cross_entropy`, with several targets for each token. It is the loss of distillation."""
    batch = arguments.items("batch", batch)
    total = _total_weight(soft_batch_to_host(batch))
    scaled = [
        SoftExample(example.tokens, example.targets, [[weight / total for weight in row] for row in example.weights])
        for example in batch
    ]
    loss = 0.0
    for example, scores in zip(scaled, trainer.forward_backward_targets(scaled), strict=True):
        loss -= sum(map(_weighted_sum, example.weights, scores))
    return loss


def pair_log_probs(
    trainer: Trainer, pairs: Iterable[Pair], policy: Policy | str = "current", temperature: float = 1.0
) -> list[tuple[float, float]]:
    """For each pair, Σ w·logp of the chosen and of the rejected. Adds no gradient."""
    # A call for each side, so that the index in an error is the pair's.
    chosen, rejected = (map(_score, side, trainer.log_probs(side, temperature, policy)) for side in sides(pairs))
    return list(zip(chosen, rejected, strict=True))


def margins(trainer: Trainer, pairs: Iterable[Pair], policy: Policy | str = "current") -> list[float]:
    """For each pair, Σ w·logp of the chosen minus that of the rejected. Adds no gradient."""
    return [chosen - rejected for chosen, rejected in pair_log_probs(trainer, pairs, policy)]


def dpo(
    trainer: Trainer, pairs: Iterable[Pair], reference_margins: Iterable[float] | None = None, beta: float = 0.1
) -> Dpo:
    """The mean of -log σ(β·(margin - reference)). The reference defaults to the margins under policy `initial`.

    The loss is taken without dropout, so a trainer with `lora_dropout` makes two passes.
    """
    pairs, beta = arguments.items("pairs", pairs), arguments.finite("beta", beta)
    if reference_margins is None:
        reference_margins = margins(trainer, pairs, "initial")
    references = arguments.numbers("reference_margins", reference_margins)
    arguments.require_length("reference_margins", references, len(pairs), "pair")

    # The loss depends only on the difference of a pair's two reference log-probabilities.
    reference_log_probs = [(margin, 0.0) for margin in references]
    report = _try_one_pass(trainer, lambda: trainer.dpo(pairs, reference_log_probs, pref_beta=beta))
    if report is None:
        return _dpo_in_two_passes(trainer, pairs, references, beta)
    wins = 0
    for index, (chosen, rejected) in enumerate(zip(*sides(pairs), strict=True)):
        margin = _score(chosen, report.log_probs[2 * index]) - _score(rejected, report.log_probs[2 * index + 1])
        wins += margin > references[index]
    return Dpo(report.loss, accuracy=wins / len(pairs))


def _dpo_in_two_passes(trainer: Trainer, pairs: list[Pair], references: list[float], beta: float) -> Dpo:
    gains = [margin - reference for margin, reference in zip(margins(trainer, pairs), references, strict=True)]

    batch = []
    for chosen, rejected, gain in zip(*sides(pairs), gains, strict=True):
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
    `Completion.log_probs`. The loss is taken without dropout, so a trainer with `lora_dropout` makes two passes.
    """
    batch, old_log_probs = checked_batch(batch), arguments.items("old_log_probs", old_log_probs)
    advantages = [
        arguments.finite(f"advantages[{index}]", advantage, index)
        for index, advantage in enumerate(arguments.items("advantages", advantages))
    ]
    arguments.require_length("old_log_probs", old_log_probs, len(batch), "example")
    arguments.require_length("advantages", advantages, len(batch), "example")
    if arguments.finite("clip", clip) < 0:
        raise arguments.unexpected("clip", clip, "at least 0")

    total = _total_weight(batch)
    rollouts = [_rollout(item, old_log_probs[index], advantages[index], index) for index, item in enumerate(batch)]
    report = _try_one_pass(trainer, lambda: trainer.policy_gradient(rollouts, clip=clip))
    return _policy_gradient_in_two_passes(trainer, rollouts, clip, total) if report is None else report.loss


def _rollout(example: Example, old_log_probs: Iterable[float], advantage: float, index: int) -> Rollout:
    """Spreads the old log-probabilities over the tokens whose weight is not zero."""
    trained = [at for at, weight in enumerate(example.weights) if weight]
    olds = arguments.numbers(f"old_log_probs[{index}]", old_log_probs, index)
    arguments.require_length(f"old_log_probs[{index}]", olds, len(trained), "weighted token", index)
    spread = [0.0] * len(example.weights)
    for at, old in zip(trained, olds, strict=True):
        spread[at] = old
    return Rollout(example.tokens, example.weights, spread, [advantage] * len(spread))


def _policy_gradient_in_two_passes(trainer: Trainer, batch: list[Rollout], clip: float, total: float) -> float:
    loss, derivatives = 0.0, []
    for example, scores in zip(batch, trainer.log_probs(batch), strict=True):
        weights = [0.0] * len(scores)
        for at, advantage in enumerate(example.advantages):
            if not example.weights[at]:
                continue
            ratio = math.exp(min(scores[at] - example.old_log_probs[at], _LARGEST_EXPONENT))
            free, clipped = ratio * advantage, min(max(ratio, 1 - clip), 1 + clip) * advantage
            share = example.weights[at] / total
            loss -= share * min(free, clipped)
            weights[at] = share * free if free <= clipped else 0.0
        derivatives.append(Example(example.tokens, weights))
    trainer.forward_backward(derivatives)
    return loss


def _try_one_pass(trainer: Trainer, loss: Callable[[], LossReport]) -> LossReport | None:
    """Has the host compute a loss in one pass. Returns None, with nothing changed, if the loss needs two passes.

    `dpo` and `clipped_policy_gradient` take their loss without dropout or NEFTune's noise, so a trainer with either
    needs a separate pass for it. They also accept arguments that the host refuses, such as a negative `beta`.
    """
    info = trainer.info().details
    if info["dropout"] != 0 or info["neftune_noise_alpha"] is not None:
        return None
    try:
        return loss()
    except InvalidError:
        return None


def _total_weight(batch: list[Example] | list[host.SoftExample]) -> float:
    total = sum(sum(example.weights) for example in batch)
    if total == 0:
        raise invalid("the weights of the batch add up to 0; expected at least one token to train")
    return total


def _scaled(example: Example, factor: float) -> Example:
    return Example(example.tokens, [weight * factor for weight in example.weights])


def _score(example: Example, log_probs: list[float]) -> float:
    return _weighted_sum(example.weights, log_probs)


def _weighted_sum(weights: Iterable[float], log_probs: list[float]) -> float:
    return sum(weight * log_prob for weight, log_prob in zip(weights, log_probs, strict=True))


def _softplus(x: float) -> float:
    """log(1 + eˣ), which is -log σ(-x), without overflow."""
    return max(x, 0.0) + math.log1p(math.exp(-abs(x)))
