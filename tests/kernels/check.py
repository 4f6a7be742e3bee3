"""Check the CUDA kernels as the real NVRTC compiles them for sm_86, sm_90 and sm_120. No GPU is needed.

Every kernel's PTX must be executed in `fthost doctor`, and agree with candle. No kernel may spill registers. Each fused
attention kernel must fit 8 warps on a multiprocessor, and have asynchronous copies in its main loop. The experts'
products for bf16 must use the tensor cores.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from compiled import Kernel, is_fused_attention, is_grouped_mma, read_kernels
from interpreted import KERNEL_SOURCES, run_doctor
from occupancy import MULTIPROCESSORS


@dataclass
class Verdict:
    architecture: int
    kernels: list[Kernel]
    faults: list[str]


def check(fthost: Path, architecture: int, sources: Path) -> Verdict:
    with tempfile.TemporaryDirectory() as scratch:
        run = run_doctor(fthost, architecture, sources, Path(scratch), keep_compiled=True)
        kernels = read_kernels(Path(scratch), architecture, run.launches)
    faults = run.faults + [fault for kernel in kernels for fault in kernel.faults()]
    if not any(is_fused_attention(kernel.name) for kernel in kernels):
        faults.append("no fused attention kernel was compiled")
    if not any(is_grouped_mma(kernel.name) for kernel in kernels):
        faults.append("no grouped product for the tensor cores was compiled")
    return Verdict(architecture, kernels, faults)


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |")


def print_registers(verdicts: list[Verdict]) -> None:
    cells: dict[str, dict[int, str]] = {}
    for verdict in verdicts:
        for kernel in verdict.kernels:
            spills = f" and {kernel.spilled_bytes} bytes spilled" if kernel.spilled_bytes else ""
            cells.setdefault(kernel.name, {})[kernel.architecture] = f"{kernel.registers}{spills}"
    print_row("Kernel", *(f"Registers, sm_{verdict.architecture}" for verdict in verdicts))
    print("|---|" + "--:|" * len(verdicts))
    for name, row in cells.items():
        print_row(f"`{name}`", *(row.get(verdict.architecture, "") for verdict in verdicts))


def print_attention(verdicts: list[Verdict]) -> None:
    loop_headings = ["Main loop: instructions", "HMMA", "LDGSTS"]
    print_row("Kernel", "For", "Registers", "Threads", "Shared bytes", "Warps on a multiprocessor", *loop_headings)
    print("|---|---|" + "--:|" * 7)
    kernels = [kernel for verdict in verdicts for kernel in verdict.kernels if is_fused_attention(kernel.name)]
    for kernel in sorted(kernels, key=lambda kernel: kernel.name):
        loops = [(loop.total(), loop["HMMA"], loop["LDGSTS"]) for loop in kernel.main_loops] or [(0, 0, 0)]
        loop_cells = [" and ".join(map(str, column)) for column in zip(*loops, strict=True)]
        for launch in kernel.launches:
            resources = [kernel.registers, launch.threads, f"{launch.shared_bytes:,}", kernel.warps(launch)]
            print_row(f"`{kernel.name}`", f"sm_{kernel.architecture}", *resources, *loop_cells)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fthost", type=Path, required=True)
    parser.add_argument("--architectures", type=int, nargs="+", choices=MULTIPROCESSORS, default=MULTIPROCESSORS)
    arguments = parser.parse_args()
    fthost = arguments.fthost.resolve()
    with ThreadPoolExecutor() as pool:
        verdicts = list(pool.map(lambda number: check(fthost, number, KERNEL_SOURCES), arguments.architectures))

    print_registers(verdicts)
    print()
    print_attention(verdicts)
    print()
    for verdict in verdicts:
        for fault in verdict.faults:
            print(f"FAILED on sm_{verdict.architecture}: {fault}")
        if not verdict.faults:
            count = len(verdict.kernels)
            print(f"sm_{verdict.architecture}: all {count} kernels pass, and their interpreted PTX agrees with candle.")
    return not any(verdict.faults for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(not main())
