"""Reads what the real NVRTC made of the kernels, and holds it to the rules for compiled code."""

import re
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from interpreted import Launch, nvidia_file
from loops import ControlFlow, split_kernels
from occupancy import resident_warps

# With fewer warps on a multiprocessor, too little work hides the latency of a load.
LEAST_ATTENTION_WARPS = 8


@dataclass
class Kernel:
    """One kernel, compiled for one architecture."""

    name: str
    architecture: int
    registers: int
    spilled_bytes: int
    static_shared_bytes: int
    launches: list[Launch]
    # The count of each opcode in each main loop. Only fused attention's loops are looked for.
    main_loops: list[Counter[str]]
    # Whether its PTX has a product on the tensor cores.
    has_mma: bool

    def warps(self, launch: Launch) -> int:
        shared_bytes = self.static_shared_bytes + launch.shared_bytes
        return resident_warps(self.architecture, self.registers, launch.threads, shared_bytes)

    def faults(self) -> list[str]:
        faults = []
        if not self.launches:
            faults.append("was never launched, so its PTX is unchecked; give it a case in the backend's conformance")
        if self.spilled_bytes:
            faults.append(f"spills {self.spilled_bytes} bytes of registers")
        if is_grouped_mma(self.name) and not self.has_mma:
            faults.append("has no tensor-core product (mma.sync) in its PTX")
        if is_fused_attention(self.name):
            warps = min(map(self.warps, self.launches), default=LEAST_ATTENTION_WARPS)
            if warps < LEAST_ATTENTION_WARPS:
                faults.append(f"fits only {warps} warps on a multiprocessor, and {LEAST_ATTENTION_WARPS} are needed")
            if not self.main_loops:
                faults.append("has no loop with both a tensor-core product (HMMA) and a barrier")
            if not all(loop["LDGSTS"] for loop in self.main_loops):
                faults.append("has no asynchronous copy (LDGSTS) in its main loop")
        return [f"{self.name} {fault}" for fault in faults]


def is_fused_attention(name: str) -> bool:
    return name.startswith("attention_")


def is_grouped_mma(name: str) -> bool:
    """Tells whether a kernel is one of the experts' products for bf16."""
    return name.startswith("grouped_") and "_plain" not in name


def figure(report: str, unit: str) -> int:
    """Returns the number before `unit` in what ptxas reported of a kernel."""
    found = re.search(rf"(\d+) {unit}", report)
    if not found:
        sys.exit(f"The compiler's log has no figure for {unit}:\n{report}")
    return int(found[1])


def disassemble(cubin: Path) -> dict[str, str]:
    command = [str(nvidia_file("bin/nvdisasm")), "--print-code", str(cubin)]
    return split_kernels(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)


def read_kernels(folder: Path, architecture: int, launches: set[Launch]) -> list[Kernel]:
    """Reads every kernel of the sources whose PTX, cubin and log the emulated driver left in `folder`."""
    kernels = []
    for ptx in sorted(folder.glob("*.ptx")):
        entries = re.split(r"\.entry (\w+)", ptx.read_text())
        names = entries[1::2]
        parts = re.split(r"Compiling entry function '(\w+)'", ptx.with_suffix(".log").read_text())
        reports = dict(zip(parts[1::2], parts[2::2], strict=True))
        listings = disassemble(ptx.with_suffix(".cubin")) if any(map(is_fused_attention, names)) else {}
        for name, code in zip(names, entries[2::2], strict=True):
            report = reports[name]
            kernel = Kernel(
                name=name,
                architecture=architecture,
                registers=figure(report, "registers"),
                spilled_bytes=figure(report, "bytes spill stores"),
                static_shared_bytes=figure(report, "bytes smem") if "smem" in report else 0,
                launches=sorted(launch for launch in launches if launch.kernel == name),
                main_loops=ControlFlow(listings[name]).main_loops() if is_fused_attention(name) else [],
                has_mma="mma.sync" in code,
            )
            kernels.append(kernel)
    return kernels
