"""The arguments and the result of the losses that the host computes: DPO and the clipped policy gradient."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from wit_world.imports import training as host

from . import arguments
from .examples import Completion, Example, checked, to_host

Pair: TypeAlias = tuple[Example, Example | None]
"""(chosen, rejected). The type admits `(row, row.rejected)`, but None is refused."""


@dataclass(frozen=True)
class Rollout(Example):
    """A sampled sequence, for the policy gradient.

    `old_log_probs` are those of the policy that sampled it. They and `advantages` have one entry for each token, which
    is ignored where the token's weight is zero.
    """

    old_log_probs: Sequence[float]
    advantages: Sequence[float]

    @staticmethod
    def from_sample(prompt: Iterable[int], completion: Completion, advantage: float) -> "Rollout":
        """Joins a prompt and a completion that was sampled from it. Each completion token gets `advantage`."""
        if not isinstance(completion, Completion):
            raise arguments.unexpected("completion", completion, "one of the results of sample")
        example = Example.from_completion(prompt, completion.tokens)
        untrained = [0.0] * (len(example.tokens) - len(completion.tokens))
        advantages = [advantage] * len(example.tokens)
        return Rollout(example.tokens, example.weights, untrained + completion.log_probs, advantages)


@dataclass(frozen=True)
class LossReport:
    """The result of `Trainer.dpo` or `Trainer.policy_gradient`. `Trainer.log` accepts its `metrics`.

    `log_probs` has a list for each example, as from `forward_backward`. A pair has two, the chosen reply's first.
    """

    loss: float
    metrics: dict[str, float]
    log_probs: list[list[float]] = field(repr=False)
    details: dict[str, Any] = field(repr=False)


def sides(pairs: Iterable[Pair]) -> tuple[list[Example], list[Example]]:
    """Checks the pairs, and returns all the chosen examples and all the rejected ones."""
    chosen, rejected = [], []
    for index, pair in enumerate(arguments.items("pairs", pairs)):
        if not isinstance(pair, Sequence) or len(pair) != 2:
            raise arguments.unexpected(f"pairs[{index}]", pair, "(chosen, rejected)", index)
        chosen.append(checked(f"pairs[{index}][0]", pair[0], index))
        rejected.append(checked(f"pairs[{index}][1]", pair[1], index))
    return chosen, rejected


def pairs_to_host(pairs: Iterable[Pair]) -> list[host.PreferencePair]:
    chosen, rejected = sides(pairs)
    return list(map(host.PreferencePair, to_host(chosen), to_host(rejected)))


def references_to_host(reference_log_probs: Iterable[Iterable[float]], pair_count: int) -> list[float]:
    references = arguments.items("reference_log_probs", reference_log_probs)
    arguments.require_length("reference_log_probs", references, pair_count, "pair")
    flat = []
    for index, reference in enumerate(references):
        both = arguments.numbers(f"reference_log_probs[{index}]", reference, index)
        arguments.require_length(f"reference_log_probs[{index}]", both, 2, "of chosen and rejected", index)
        flat += both
    return flat


def rollouts_to_host(batch: Iterable[Rollout]) -> list[host.Rollout]:
    batch = arguments.items("batch", batch)
    rollouts = []
    for index, (rollout, example) in enumerate(zip(batch, to_host(batch), strict=True)):
        if not isinstance(rollout, Rollout):
            raise arguments.unexpected(f"batch[{index}]", rollout, "a Rollout", index)
        old_log_probs = arguments.numbers(f"batch[{index}].old_log_probs", rollout.old_log_probs, index)
        advantages = arguments.numbers(f"batch[{index}].advantages", rollout.advantages, index)
        rollouts.append(host.Rollout(example, old_log_probs, advantages))
    return rollouts


def report_from_host(report: host.LossReport) -> LossReport:
    log_probs = [scores.log_probs for scores in report.scores]
    return LossReport(report.loss, json.loads(report.metrics), log_probs, json.loads(report.details))
