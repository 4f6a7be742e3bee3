"""Runs doctor's cases under compute-sanitizer. Their guards see what memcheck cannot: a write to the next buffer."""

import shutil

from .. import Unavailable, fthost
from ..check import Check

# racecheck is slow, so it watches only the kernels whose names contain one of these.
RACECHECK_KERNELS = ["attention_", "attend_", "delta_", "grouped_", "route", "sort_by_expert"]
# The report keeps this much of what each tool prints.
KEPT_CHARACTERS = 100_000


def run(check: Check) -> None:
    program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if program is None:
        raise Unavailable("memory errors and races, because compute-sanitizer is not on PATH")
    # fthost looks for a kernel in one module after another, which causes API errors that do no harm.
    common_flags = ["--target-processes", "all", "--error-exitcode", "1", "--report-api-errors", "no"]
    filters = [word for name in RACECHECK_KERNELS for word in ["--kernel-name", f"kns={name}"]]
    doctor = [fthost.BINARY, "doctor", "--device", fthost.DEVICE]
    for tool, flags in [("memcheck", []), ("racecheck", filters)]:
        process = check.start([program, "--tool", tool, *flags, *common_flags, *doctor])
        output = process.finish(check.deadline, must_succeed=False)
        if "Device not supported" in output:
            raise Unavailable("memory errors and races, because compute-sanitizer does not support this device")
        summaries = [line.strip("= ") for line in output.splitlines() if "SUMMARY" in line]
        figures = {"summaries": summaries, "output": output[:KEPT_CHARACTERS]}
        check.record(tool, figures, f"{tool}: {'; '.join(summaries)}", is_headline=True)
        is_clean = bool(summaries) and all(": 0 " in line for line in summaries)
        has_run = process.exit_code == 0 and "operations: all agree" in output
        check.expect(is_clean and has_run, f"{tool} found a fault, or did not run the cases\n{output[:3000]}")
