"""Times training, beside transformers with PEFT on the same weights, adapter and rows."""

import json

from .. import fthost
from ..check import Check
from ..comparison import H100_GOAL, H100_TARGET, Peer, expect_at_least, has_h100_rates
from ..memory import MemoryMeter
from ..steps import BF16_LIMIT, compare_steps


def run(check: Check, quantized: bool) -> None:
    workload = check.workload
    folder = check.preparation.job_folder()
    keys = fthost.precision_keys(quantized)
    plan = fthost.plan(check, folder, keys)
    meter = MemoryMeter(check)
    report = fthost.train(check, folder, keys, meter)

    # fthost's rate leaves out its first step, in which kernels are loaded and tested.
    rate = report["tokens_per_second"]
    figures = {key: report[key] for key in ["tokens_per_second", "log_history", "notices"]}
    has_target = workload.is_full_size and not quantized and has_h100_rates(check.gpu.name)
    target = f" (the target is {H100_TARGET}, and the goal {H100_GOAL})" if has_target else ""
    check.record("fthost", figures | {"plan": plan}, f"fthost: {rate:.0f} tokens/s{target}", is_headline=True)
    meter.judge("memory", plan, report["planned_bytes"], report["peak_bytes"])
    expected_tokens = workload.steps * workload.rows * workload.row_len
    check.expect(report["tokens"] == expected_tokens, f"fthost trained {report['tokens']} of {expected_tokens} tokens")
    for notice in fthost.unexpected_notices(report):
        check.fail(notice)
    if has_target:
        expect_at_least(check, "training", rate, H100_TARGET, "the target")

    rows = fthost.tokenized_rows(check, folder)
    learning_rate = json.loads((folder / "train.yaml").read_text())["learning_rate"]
    theirs = Peer(check, folder, quantized, trains=True).ask("train", rows, workload.steps, learning_rate)
    peer_rate = theirs["tokens_per_second"]
    ratio = rate / peer_rate
    text = f"transformers with PEFT, {theirs['setting']}: {peer_rate:.0f} tokens/s; fthost has {ratio:.2f} times that"
    check.record("peer", theirs | {"ratio": ratio}, text, is_headline=True)
    expect_at_least(check, "training", rate, peer_rate, "the peer's rate")
    # This shows that both sides did the same work. Later steps drift apart, since each builds on the last's rounding.
    compare_steps(check, "first step", report["log_history"][:1], theirs["log_history"][:1], BF16_LIMIT)
