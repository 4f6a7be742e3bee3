"""The steps of training, for loops and losses that the experiment writes itself."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self, TypeAlias

from wit_world.imports import training as host

from . import arguments
from .config import Config
from .distillation import SoftExample, TokenScores, soft_batch_to_host, target_scores_from_host, token_scores_from_host
from .errors import call
from .examples import Completion as Completion
from .examples import Example, Row, from_host, to_host
from .handle import Handle
from .objectives import LossReport, Pair, Rollout, pairs_to_host, references_to_host, report_from_host, rollouts_to_host

Policy: TypeAlias = Literal["current", "initial", "base"]
"""`initial` is the adapter as it was opened, and `base` is no adapter. A snapshot's name may stand for any."""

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

    @property
    def snapshots(self) -> list[str]:
        """The names of the trainer's snapshots."""
        return list(self.details["snapshots"])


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
        self, batch: Iterable[Example], temperature: float = 1.0, policy: Policy | str = "current"
    ) -> list[list[float]]:
        """One for each token of each example, and zero where the weight is zero. Dropout is off."""
        options = _options(temperature=temperature, policy=policy)
        return [scores.log_probs for scores in call(self._live.log_probs, to_host(batch), options)]

    def score_tokens(
        self,
        sequences: Iterable[Iterable[int]],
        *,
        top_k: int = 0,
        temperature: float = 1.0,
        policy: Policy | str = "current",
    ) -> list[TokenScores]:
        """Scores every token of each sequence, and finds the `top_k` likeliest tokens at each position."""
        options = _options(top_k=top_k, temperature=temperature, policy=policy)
        scores = call(self._live.score_tokens, arguments.sequences("sequences", sequences), options)
        return list(map(token_scores_from_host, scores))

    def score_targets(
        self,
        batch: Iterable[SoftExample],
        *,
        all_positions: bool = False,
        temperature: float = 1.0,
        policy: Policy | str = "current",
    ) -> list[list[list[float]]]:
        """Returns the log-probability of each target of each token of each example.

        A token whose weights are all zero gets zeros, unless `all_positions` is set.
        """
        examples = soft_batch_to_host(batch)
        options = _options(all_positions=all_positions, temperature=temperature, policy=policy)
        return target_scores_from_host(examples, call(self._live.score_targets, examples, options))

    def rewards(self, sequences: Iterable[Iterable[int]], *, policy: Policy | str = "current") -> list[float]:
        """Returns a reward model's score of each sequence, taken at its last token. The config must say `stage: rm`."""
        return call(self._live.rewards, arguments.sequences("sequences", sequences), _options(policy=policy))

    def forward_backward(self, batch: Iterable[Example], temperature: float = 1.0) -> list[list[float]]:
        """Scores the batch like `log_probs`, and adds the gradient of -Σ weight·log_prob to the pending one.

        Weights may be negative, so any loss over log-probabilities can be trained by passing its negated derivative.
        """
        options = _options(temperature=temperature)
        return [scores.log_probs for scores in call(self._live.forward_backward, to_host(batch), options)]

    def forward_backward_targets(
        self, batch: Iterable[SoftExample], *, all_positions: bool = False, temperature: float = 1.0
    ) -> list[list[list[float]]]:
        """Works like `forward_backward`, with several targets for each token. It returns what `score_targets` does."""
        examples = soft_batch_to_host(batch)
        options = _options(all_positions=all_positions, temperature=temperature)
        return target_scores_from_host(examples, call(self._live.forward_backward_targets, examples, options))

    def dpo(
        self,
        pairs: Iterable[Pair],
        reference_log_probs: Iterable[Iterable[float]] | None = None,
        *,
        reference: Policy | str | None = None,
        pref_loss: Literal["sigmoid", "hinge", "ipo", "orpo", "simpo"] | None = None,
        pref_beta: float | None = None,
        pref_ftx: float | None = None,
        dpo_label_smoothing: float | None = None,
        simpo_gamma: float | None = None,
        temperature: float = 1.0,
        reduction: Literal["mean", "sum"] = "mean",
        forward_only: bool = False,
    ) -> LossReport:
        """Adds the gradient of the DPO loss of (chosen, rejected) pairs. `lora_dropout` applies.

        The host scores the pairs under the policy `reference`, which is `initial` by default, unless it is given
        `reference_log_probs`, as `losses.pair_log_probs` computes them. The options from `pref_loss` to `simpo_gamma`
        have the meanings and the defaults of a config's keys. `forward_only` adds no gradient, and has no dropout.
        """
        host_pairs = pairs_to_host(pairs)
        references = [] if reference_log_probs is None else references_to_host(reference_log_probs, len(host_pairs))
        options = _options(
            reference=reference,
            pref_loss=pref_loss,
            pref_beta=pref_beta,
            pref_ftx=pref_ftx,
            dpo_label_smoothing=dpo_label_smoothing,
            simpo_gamma=simpo_gamma,
            temperature=temperature,
            reduction=reduction,
            forward_only=forward_only,
        )
        return report_from_host(call(self._live.dpo, host_pairs, references, options))

    def policy_gradient(
        self,
        batch: Iterable[Rollout],
        *,
        clip: float | None = None,
        clip_low: float | None = None,
        clip_high: float | None = None,
        temperature: float = 1.0,
        reduction: Literal["mean", "sum"] = "mean",
        forward_only: bool = False,
    ) -> LossReport:
        """Adds the gradient of the clipped loss of PPO and GRPO. `lora_dropout` applies.

        The loss is the weighted mean of -min(r·A, clamp(r, 1 - clip_low, 1 + clip_high)·A), where r = exp(logp - old).
        Both bounds default to `clip`, which is 0.2 by default. `forward_only` adds no gradient, and has no dropout.
        """
        options = _options(
            clip=clip,
            clip_low=clip_low,
            clip_high=clip_high,
            temperature=temperature,
            reduction=reduction,
            forward_only=forward_only,
        )
        return report_from_host(call(self._live.policy_gradient, rollouts_to_host(batch), options))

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
        policy: Policy | str = "current",
        stop: Sequence[str | int] | None = None,
    ) -> list[Completion]:
        """One completion per prompt. Temperature zero is greedy. Texts or ids in `stop` replace the template's."""
        ids = arguments.sequences("prompts", prompts)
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

    def snapshot(self, name: str) -> None:
        """Keeps a frozen copy of the adapter as it is now, which `policy` can then name.

        It replaces a snapshot of that name. Snapshots outlast `load` but not `reset`, and are not saved.
        """
        call(self._live.snapshot, arguments.text("name", name))

    def drop_snapshot(self, name: str) -> None:
        call(self._live.drop_snapshot, arguments.text("name", name))

    def log(self, figures: Mapping[str, float | str | Sequence[str]]) -> None:
        """Adds numbers, texts and lists of texts to the log of `output_dir`. The numbers are also shown and plotted."""
        entry = json.loads(arguments.json_object("figures", figures))
        # The host would take a bare text such as "inf" for a number that is not finite.
        marked = {name: {"text": value} if isinstance(value, str) else value for name, value in entry.items()}
        call(self._live.log, json.dumps(marked, ensure_ascii=False))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a PEFT adapter with its optimizer state, all or nothing."""
        call(self._live.save, arguments.path("folder", folder))

    def load(self, folder: str | os.PathLike[str]) -> None:
        call(self._live.load, arguments.path("folder", folder))


def _options(**options: object) -> str:
    return arguments.json_object("options", options)
