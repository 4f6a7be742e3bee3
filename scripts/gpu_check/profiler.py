"""Times each kernel of a trainer's calls, from the notices that fthost gives under `FTHOST_CUDA_PROFILE`.

fthost shows a notice only once. A kernel is therefore missing from a profile if an earlier profile of the same trainer
had it with the same number of calls and the same time. Callers avoid that by making calls of different lengths.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from . import Failure
from .check import Check
from .fthost import Guest, Keys

KERNEL_NOTICE = re.compile(r"notice: kernel (?P<name>.+): (?P<calls>\d+) calls in (?P<milliseconds>[\d.]+) ms")


@dataclass(frozen=True)
class KernelTime:
    calls: int
    milliseconds: float


# The time of each kernel, by its name.
Profile = dict[str, KernelTime]


def parse_profile(notices: str) -> Profile:
    matches = KERNEL_NOTICE.finditer(notices)
    return {found["name"]: KernelTime(int(found["calls"]), float(found["milliseconds"])) for found in matches}


def examples(rows: list[list[int]]) -> list[object]:
    """Returns the rows as a trainer takes them, with every token but the first trained."""
    return [{"tokens": ids, "weights": [0] + [1] * (len(ids) - 1)} for ids in rows]


class Profiler:
    """A trainer whose worker waits for every kernel."""

    def __init__(self, check: Check, folder: Path, config: Keys) -> None:
        self.guest = Guest(check, folder, FTHOST_CUDA_PROFILE="1")
        self.guest.open_trainer(config)
        # A worker's first attention runs its self-test, whose kernels belong in no later profile.
        self.guest.call("log_probs", examples([[1, 2]]))
        notices = self.guest.process.take_errors()
        self.first_call = parse_profile(notices)
        if not self.first_call:
            raise Failure("fthost gave no kernel's time under FTHOST_CUDA_PROFILE")
        for line in notices.splitlines():
            if "fused attention" in line:
                check.fail(line)

    def profile(self, *calls: list[object]) -> Profile:
        """Makes the calls, each a method and its arguments, twice. The first round warms their kernels up."""
        profiles: list[Profile] = [{} for _ in calls]
        for _ in range(2):
            for profile, (method, *arguments) in zip(profiles, calls, strict=True):
                self.guest.call(str(method), *arguments)
                # A kernel that the second round leaves out took the same time as in the first, and keeps that entry.
                profile.update(parse_profile(self.guest.process.take_errors()))

        total: Profile = {}
        for profile in profiles:
            for name, more in profile.items():
                so_far = total.get(name, KernelTime(0, 0.0))
                total[name] = KernelTime(so_far.calls + more.calls, round(so_far.milliseconds + more.milliseconds, 1))
        return dict(sorted(total.items(), key=lambda item: -item[1].milliseconds))
