"""What a part works with: its deadline, its processes, and its place in the report."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import HOME
from .nvml import Gpu
from .preparation import Preparation
from .processes import Process
from .report import PartResult, Report
from .workload import Workload


@dataclass
class Check:
    name: str
    workload: Workload
    gpu: Gpu
    preparation: Preparation
    report: Report
    # An empty folder, which is removed when the part ends.
    scratch: Path
    # The value of `time.monotonic()` at which the part's budget is spent.
    deadline: float
    # These are killed when the part ends.
    processes: list[Process] = field(default_factory=list)

    @property
    def result(self) -> PartResult:
        return self.report.parts[self.name]

    def is_out_of_time(self) -> bool:
        return time.monotonic() >= self.deadline

    def start(self, command: Sequence[object], folder: Path = HOME, **variables: str) -> Process:
        # With VIRTUAL_ENV, fthost finds the NVRTC and cuBLAS that pip has put beside PyTorch.
        environment = {"VIRTUAL_ENV": sys.prefix, **os.environ, "FTHOST_CUDA_KERNELS": str(HOME / "kernels")}
        process = Process(command, folder, environment | variables, self.report.commands_log)
        self.processes.append(process)
        return process

    def record(self, key: str, figures: object, text: str, is_headline: bool = False) -> None:
        """Puts `figures` in the report under `key`, and `text` in the log. The summary repeats a headline."""
        self.result.figures[key] = figures
        if is_headline:
            self.result.headlines.append(text)
        self.report.save()
        self.report.say(text)

    def fail(self, complaint: str) -> None:
        """Fails the part, but lets it go on to its other results."""
        self.result.failures.append(complaint)
        self.report.save()
        self.report.say(f"FAILED: {complaint}")

    def expect(self, condition: bool, complaint: str) -> None:
        if not condition:
            self.fail(complaint)

    def omit(self, reason: str) -> None:
        """Says what could not be checked, and why. The part then counts as incomplete, unless it fails."""
        if reason not in self.result.omissions:
            self.result.omissions.append(reason)
            self.report.save()
            self.report.say(f"not checked: {reason}")


@dataclass(frozen=True)
class Part:
    run: Callable[[Check], None]
    # The budget, under the default time limit.
    seconds: float
    # Whether the part measures time, or the whole GPU's memory, so that nothing may run beside it.
    runs_alone: bool = False
    # Whether the part calls `Preparation.job_folder`.
    uses_model: bool = False
    # Whether the part opens a `Peer`.
    uses_peer: bool = False

    @property
    def waits_for_preparation(self) -> bool:
        return self.runs_alone or self.uses_model or self.uses_peer
