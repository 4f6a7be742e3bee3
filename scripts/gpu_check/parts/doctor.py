"""Compares every operation with its definition, and measures what the CUDA context costs once all have run."""

import json

from .. import MIB, fthost
from ..check import Check
from ..memory import MemoryMeter, plan_part

# The size of doctor's arena, `LAYOUT` in host/backend/src/conformance/mod.rs. tests/gpu-check fails if they differ.
ARENA_BYTES = 32 * MIB


def run(check: Check) -> None:
    version = check.start([fthost.BINARY, "--version"]).finish(check.deadline).strip()
    check.report.setup["fthost"] = version

    # No other worker uses every kernel. On a machine that is new to fthost, this one also runs NVRTC.
    meter = MemoryMeter(check)
    process = check.start([fthost.BINARY, "doctor", "--device", "cuda", "--json"])
    answer = json.loads(process.finish(check.deadline, lambda: meter.sample(process), must_succeed=False))
    if "findings" not in answer:
        check.fail(f"{process.name}: {answer}")
        return
    findings = answer["findings"]
    lines = [f"{finding['status']:<8}{finding['subject']}: {finding['detail']}" for finding in findings]
    check.record("findings", findings, "\n".join(lines))
    statuses = {finding["subject"]: finding["status"] for finding in findings}
    failed = [line for line in lines if line.startswith("failed")]
    if failed:
        # After a fault in a kernel every later case fails too, so the first one matters most.
        check.fail(f"{len(failed)} of doctor's checks failed, first {failed[0].removeprefix('failed').strip()}")
    elif statuses.get(f"{fthost.DEVICE} operations") != "ok":
        missing = [finding["detail"] for finding in findings if finding["status"] == "missing"]
        check.fail(f"no operation ran on {fthost.DEVICE}: {'; '.join(missing)}")
        return

    # The plan of any tiny model has the workspace and the allowances that doctor's worker has.
    plan = fthost.plan(check, fthost.REFERENCE / "head64", {})
    meter.judge("memory", plan, ARENA_BYTES + plan_part(plan, "workspace") + plan_part(plan, "CUDA context"))
