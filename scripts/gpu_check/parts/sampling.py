"""Times sampling with an adapter, beside transformers' `generate` on the same weights and prompts."""

from collections.abc import Callable
from dataclasses import asdict, dataclass

from .. import Failure, fthost, random_model
from ..check import Check
from ..comparison import Peer, expect_at_least
from ..memory import MemoryMeter

# Both sides take these under the same names. They make both filters run.
OPTIONS = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}

# A sampler takes prompts and a number of new tokens. It returns the completions, and the seconds that they took.
Sampler = Callable[[list[list[int]], int], tuple[list[list[int]], float]]


@dataclass(frozen=True)
class Timing:
    # The new tokens of a whole call, over its duration with the prefill.
    tokens_per_second: float
    seconds: float
    # The duration of a call for one new token, which is little more than the prefill.
    prefill_seconds: float
    # The mean time from one token of a sequence to its next.
    decode_milliseconds: float

    def __str__(self) -> str:
        return (
            f"{self.tokens_per_second:.0f} tokens/s "
            f"(prefill {1e3 * self.prefill_seconds:.0f} ms, then {self.decode_milliseconds:.1f} ms a token)"
        )


def time_sampler(check: Check, sample: Sampler, sequences: int) -> Timing:
    workload = check.workload
    # The prompts all differ, so none shares a prefill.
    prompts = random_model.random_ids(workload.shape, sequences, workload.prompt_len)

    def timed_call(new_tokens: int) -> float:
        completions, seconds = sample(prompts, new_tokens)
        if [len(tokens) for tokens in completions] != [new_tokens] * sequences:
            raise Failure(f"not each of the {sequences} prompts got {new_tokens} new tokens")
        return seconds

    # The warm-up is a whole call, because a library may choose or compile a kernel for each length of the cache.
    timed_call(workload.new_tokens)
    seconds = timed_call(workload.new_tokens)
    prefill_seconds = timed_call(1)
    return Timing(
        tokens_per_second=sequences * workload.new_tokens / seconds,
        seconds=seconds,
        prefill_seconds=prefill_seconds,
        decode_milliseconds=1e3 * (seconds - prefill_seconds) / (workload.new_tokens - 1),
    )


def time_fthost(check: Check, quantized: bool) -> dict[int, Timing]:
    """Samples in a trainer that could also train, as in reinforcement learning."""
    folder = check.preparation.job_folder()
    keys = fthost.precision_keys(quantized)
    plan = fthost.plan(check, folder, keys)
    meter = MemoryMeter(check)
    guest = fthost.Guest(check, folder)
    guest.open_trainer(fthost.trainer_config(folder, keys, plan["available_bytes"]))

    def sample(prompts: list[list[int]], new_tokens: int) -> tuple[list[list[int]], float]:
        found = guest.call("sample", prompts, OPTIONS | {"max_new_tokens": new_tokens, "stop": []})
        meter.sample(guest.process)
        return [completion["tokens"] for completion in found], guest.seconds

    timings = {}
    for sequences in check.workload.sequence_counts:
        timing = timings[sequences] = time_sampler(check, sample, sequences)
        check.record(f"fthost, {sequences}", asdict(timing), f"fthost, {sequences} at once: {timing}", is_headline=True)
    meter.judge("memory", plan, guest.call("info")["planned_bytes"])
    guest.close()
    return timings


def run(check: Check, quantized: bool) -> None:
    our_timings = time_fthost(check, quantized)
    peer = Peer(check, check.preparation.job_folder(), quantized, trains=False)

    def sample(prompts: list[list[int]], new_tokens: int) -> tuple[list[list[int]], float]:
        found = peer.ask("sample", prompts, OPTIONS | {"max_new_tokens": new_tokens})
        return found["completions"], peer.seconds

    for sequences, ours in our_timings.items():
        theirs = time_sampler(check, sample, sequences)
        ratio = ours.tokens_per_second / theirs.tokens_per_second
        text = f"generate, {sequences} at once: {theirs}; fthost has {ratio:.2f} times that"
        check.record(f"peer, {sequences}", asdict(theirs) | {"ratio": ratio}, text, is_headline=True)
        what = f"sampling {sequences} at once"
        expect_at_least(check, what, ours.tokens_per_second, theirs.tokens_per_second, "the peer's rate")
