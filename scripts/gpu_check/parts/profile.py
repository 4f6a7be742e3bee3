"""Gives each kernel's time in a training step and in sampling."""

from dataclasses import asdict

from .. import fthost, random_model
from ..check import Check
from ..profiler import Profile, Profiler, examples
from .sampling import OPTIONS

# Sampling is profiled on short prompts, so that decoding takes most of the time and the prefill little.
PROMPT_LEN = 2
MAX_NEW_TOKENS = 16


def record_profile(check: Check, name: str, profile: Profile) -> None:
    launches = sum(kernel.calls for kernel in profile.values())
    milliseconds = sum(kernel.milliseconds for kernel in profile.values())
    lines = [f"{name}: {launches} launches in {milliseconds:.1f} ms, with a wait for each"]
    for kernel_name, kernel in profile.items():
        lines.append(f"  {kernel.milliseconds:9.1f} ms {kernel.calls:7} calls  {kernel_name}")
    check.record(name, {kernel_name: asdict(kernel) for kernel_name, kernel in profile.items()}, "\n".join(lines))


def run(check: Check, quantized: bool) -> None:
    workload = check.workload
    folder = check.preparation.job_folder()
    keys = fthost.precision_keys(quantized)
    plan = fthost.plan(check, folder, keys)
    profiler = Profiler(check, folder, fthost.trainer_config(folder, keys, plan["available_bytes"]))

    rows = examples(random_model.random_ids(workload.shape, workload.rows, workload.row_len))
    record_profile(check, "a training step", profiler.profile(["cross_entropy", rows], ["optim_step", 1e-4]))

    most_tokens = min(workload.new_tokens, MAX_NEW_TOKENS)
    calls = [(min(workload.sequence_counts), most_tokens), (max(workload.sequence_counts), most_tokens // 2)]
    for sequences, new_tokens in calls:
        options = OPTIONS | {"max_new_tokens": new_tokens, "stop": []}
        prompts = random_model.random_ids(workload.shape, sequences, PROMPT_LEN)
        name = f"sampling {new_tokens} tokens, {sequences} at once"
        record_profile(check, name, profiler.profile(["sample", prompts, options]))
