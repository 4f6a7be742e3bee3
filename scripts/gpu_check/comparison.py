"""Drives the peer in `peer.py`, and says what fthost's rates must reach."""

import time
from pathlib import Path
from typing import Any

from . import Unavailable
from .check import Check

# The tokens per second that training in bf16 must reach on an H100, and the goal beyond that.
H100_TARGET = 13_000
H100_GOAL = 15_000


def has_h100_rates(gpu_name: str) -> bool:
    """An H200 has an H100's processor. The PCIe and NVL cards of both have lower rates, and so have no target."""
    words = gpu_name.replace("-", " ").split()
    return any(word in words for word in ["H100", "H200"]) and not any(word in words for word in ["PCIe", "NVL"])


def expect_at_least(check: Check, what: str, rate: float, least: float, source: str) -> None:
    """Fails the part if `rate`, in tokens per second, is below the `least` that `source` sets."""
    if check.workload.is_full_size:
        check.expect(rate >= least, f"{what}: {rate:.0f} tokens/s is below {source}, {least:.0f}")
    else:
        check.omit("the rates, which mean nothing with --small")


class Peer:
    """transformers with PEFT, with the model and the adapter of `folder` loaded. It ends with the part.

    Where it cannot run on this machine, the part ends as incomplete. So fthost's own figures must be recorded first.
    """

    def __init__(self, check: Check, folder: Path, quantized: bool, trains: bool) -> None:
        self._check = check
        self._process = check.preparation.take_peer()
        check.processes.append(self._process)
        # The duration of the last request, from sending it to the arrival of its answer.
        self.seconds = 0.0
        check.report.setup["peer"] = self._receive()["versions"]
        # Other commands have written to the log since the peer started, and its own errors should not show that.
        self._process.take_errors()
        loaded = self.ask("load", str(folder), quantized, trains, check.workload.is_full_size)
        check.report.setup["peer_device"] = loaded["device"]

    def _receive(self) -> Any:
        answer = self._process.receive(self._check.deadline)
        if "unavailable" in answer:
            raise Unavailable(f"the comparison with transformers, because {answer['unavailable']}")
        return answer

    def ask(self, *request: object) -> Any:
        started = time.perf_counter()
        self._process.send(request)
        answer = self._receive()
        self.seconds = self._process.last_line_time - started
        return answer
