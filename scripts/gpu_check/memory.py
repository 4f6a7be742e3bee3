"""Measures the memory of fthost's workers from outside, on the GPU and on the host, and holds it to their plan."""

import contextlib
import re
from pathlib import Path
from typing import Any

from . import MIB
from .check import Check
from .processes import Process


def plan_part(plan: Any, name: str) -> int:
    """Returns the bytes of one line of `fthost plan`."""
    return int({part["name"]: part["bytes"] for part in plan["parts"]}[name])


def process_sizes(pid: int) -> dict[str, int]:
    """Returns the sizes in /proc/PID/status, in bytes. A process that has ended has none."""
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
        return {key: int(kib) << 10 for key, kib in re.findall(r"^(\w+):\s+(\d+) kB", status, re.MULTILINE)}
    return {}


class MemoryMeter:
    """The peaks of one command's workers. It must be made before the command starts."""

    def __init__(self, check: Check) -> None:
        self._check = check
        self._used_before = check.gpu.used_bytes()
        # The most that the driver has charged one worker.
        self.charged_bytes = 0
        # The most that the whole GPU's used memory has risen.
        self.risen_bytes = 0
        # The most that one worker has had resident on the host, and the most of that which was not mapped from files.
        self.resident_bytes = 0
        self.anonymous_bytes = 0

    def sample(self, process: Process) -> None:
        gpu = self._check.gpu
        used = gpu.used_bytes()
        if used is not None and self._used_before is not None:
            self.risen_bytes = max(self.risen_bytes, used - self._used_before)
        charges = gpu.charges()
        for pid in process.descendants():
            sizes = process_sizes(pid)
            self.charged_bytes = max(self.charged_bytes, charges.get(pid, 0))
            # gVisor gives only VmRSS.
            self.resident_bytes = max(self.resident_bytes, sizes.get("VmHWM", 0), sizes.get("VmRSS", 0))
            self.anonymous_bytes = max(self.anonymous_bytes, sizes.get("RssAnon", 0))

    def judge(self, key: str, plan: Any, planned_bytes: int, reported_bytes: int = 0) -> None:
        """Records the peaks under `key`, and fails the part if one is above its plan.

        `plan` gives the allowances. `planned_bytes` is the worker's one allocation plus the allowance for its context.
        `reported_bytes` is the peak that fthost itself has measured, if any.
        """
        check = self._check
        context_allowance = plan_part(plan, "CUDA context")
        allocation = planned_bytes - context_allowance
        # In a container NVML knows no worker by its pid, so the rise of the whole GPU stands in for the charge.
        measured = max(self.charged_bytes or self.risen_bytes, reported_bytes)
        context = measured - allocation if measured >= allocation else None
        figures = {
            "planned_bytes": planned_bytes,
            "measured_bytes": None if context is None else measured,
            "measured_by": "process" if self.charged_bytes else "whole GPU",
            "reported_peak_bytes": reported_bytes or None,
            "context_bytes": context,
            "context_allowance_bytes": context_allowance,
            "host_resident_bytes": self.resident_bytes or None,
            "host_anonymous_bytes": self.anonymous_bytes or None,
            "host_allowance_bytes": plan["host_bytes"],
        }

        if context is None:
            on_gpu = "unknown"
            check.omit("the GPU's memory, because NVML never showed the worker's allocation")
        else:
            on_gpu = (
                f"{measured // MIB} MiB of {planned_bytes // MIB} planned, "
                f"of which the context is {context // MIB} of {context_allowance // MIB} allowed"
            )
            check.report.note_context(check.name, context, context_allowance)
        on_host = f"{self.resident_bytes // MIB} MiB of {plan['host_bytes'] // MIB} allowed"
        if not self.resident_bytes:
            on_host = "unknown"
            check.omit("the host's memory, because /proc showed no worker's")
        check.record(key, figures, f"GPU: {on_gpu}; host: {on_host}", is_headline=key == "memory")
        check.expect(measured <= planned_bytes, f"{key}: the worker took more of the GPU than its plan")
        check.expect(self.resident_bytes <= plan["host_bytes"], f"{key}: the worker took more of the host than allowed")
