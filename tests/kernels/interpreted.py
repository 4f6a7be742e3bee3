"""Runs `fthost doctor` on an emulated GPU that interprets the real NVRTC's PTX."""

import json
import os
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KERNEL_SOURCES = ROOT / "host/backend/kernels"


@dataclass(frozen=True, order=True)
class Launch:
    kernel: str
    threads: int
    shared_bytes: int


@dataclass
class DoctorRun:
    # What `doctor` and the emulated driver found wrong. It is empty if every operation agreed with candle.
    faults: list[str]
    launches: set[Launch]


def nvidia_file(path: str) -> Path:
    """Finds a file of NVIDIA's wheels in the environment of the Python that is running."""
    found = Path(sysconfig.get_path("purelib")) / "nvidia/cu13" / path
    if not found.exists():
        requirements = Path(__file__).with_name("requirements.txt")
        sys.exit(f"{found} is missing. Get it with: {sys.executable} -m pip install -r {requirements}")
    return found


def run_doctor(fthost: Path, architecture: int, sources: Path, folder: Path, keep_compiled: bool) -> DoctorRun:
    """Checks the kernels in `sources` on an architecture such as 90, with `folder` to work in.

    With `keep_compiled`, each source's PTX, cubin and compiler log are left in `folder`.
    """
    trace = folder / "trace.jsonl"
    trace.touch()
    variables = {
        "EMULATED_CUDA_MODE": "ptx",
        "EMULATED_CUDA_NVRTC": str(nvidia_file("lib/libnvrtc.so.13")),
        "EMULATED_CUDA_DEVICES": f"{architecture // 10}.{architecture % 10}:4096",
        "EMULATED_CUDA_TRACE": str(trace),
        "FTHOST_CUDA_KERNELS": str(sources),
        # With an empty cache, everything is compiled.
        "XDG_CACHE_HOME": str(folder / "cache"),
    }
    if keep_compiled:
        variables["EMULATED_CUDA_COMPILED"] = str(folder)
    command = [str(ROOT / "scripts/with-emulated-cuda"), str(fthost), "doctor", "--device", "cuda", "--json"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    findings = json.loads(done.stdout or "{}").get("findings")
    if not findings:
        sys.exit(f"fthost doctor gave no findings:\n{done.stdout}{done.stderr[-4000:]}")

    faults = [line for line in done.stderr.splitlines() if line.startswith("emulated CUDA:")]
    # `doctor` itself passes when a library is missing, but then nothing has been checked.
    faults += [f"{finding['subject']}: {finding['detail']}" for finding in findings if finding["status"] != "ok"]
    calls = [json.loads(line) for line in trace.read_text().splitlines()]
    kernels = [call for call in calls if call["call"] == "kernel"]
    return DoctorRun(faults, {Launch(call["name"], call["threads"], call["shared_bytes"]) for call in kernels})
