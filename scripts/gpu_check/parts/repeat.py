"""Trains many times from one guest, and checks that each run gives the same loss and returns all of its memory."""

import json
import shutil
import time

from .. import MIB, Failure, Unavailable, fthost
from ..check import Check
from ..memory import MemoryMeter

# How long the driver gets to count the last worker's memory as free.
SETTLING_SECONDS = 2


def run(check: Check) -> None:
    repeats = check.workload.repeats
    folder = shutil.copytree(fthost.REFERENCE / "head64", check.scratch / "job")
    config = {
        "model_name_or_path": "model",
        "do_train": True,
        "dataset": "tiny",
        "template": "chatml",
        "bf16": True,
        "max_steps": check.workload.repeat_steps,
        "output_dir": "saves/out",
        "overwrite_output_dir": True,
    }
    used_before = check.gpu.used_bytes()
    meter = MemoryMeter(check)
    process = fthost.Guest(check, folder).process
    for _ in range(repeats):
        process.send(["run_exp", config])
        process.send(["budget"])
    answers = [json.loads(line) for line in process.finish(check.deadline, lambda: meter.sample(process)).splitlines()]
    reports = answers[::2]
    budgets = answers[1::2]
    errors = [report["error"]["message"] for report in reports if "error" in report]
    if errors or len(reports) != repeats:
        raise Failure(f"{len(reports) - len(errors)} of {repeats} runs succeeded: {errors[:1]}")

    settled = time.monotonic() + SETTLING_SECONDS
    while (used_after := check.gpu.used_bytes()) != used_before and time.monotonic() < settled:
        time.sleep(0.1)
    planned = reports[0]["planned_bytes"]
    peak = max(report["peak_bytes"] for report in reports)
    losses = [report["train_loss"] for report in reports]
    figures = {
        "losses": losses,
        "planned_bytes": planned,
        "reported_peak_bytes": peak,
        "risen_bytes": meter.risen_bytes,
        "used_bytes_before": used_before,
        "used_bytes_after": used_after,
    }
    sizes = f"planned {planned // MIB} MiB, charged {peak // MIB}, and the GPU's use rose by {meter.risen_bytes // MIB}"
    check.record("runs", figures, f"{repeats} runs: {sizes}", is_headline=True)
    check.expect(len(set(losses)) == 1, "the losses differ from run to run")
    check.expect(all(budget["held"] == 0 for budget in budgets), "the ledger held memory after a run")
    if used_before is None:
        raise Unavailable("the GPU's memory, because NVML does not give it")
    check.expect(used_after == used_before, f"the GPU had {used_before} bytes in use before, and {used_after} after")
    check.expect(peak > 0, "fthost measured no peak")
    check.expect(max(peak, meter.risen_bytes) <= planned, "a run took more of the GPU than its plan")
