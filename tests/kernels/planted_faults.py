"""Show that check.py can fail, by planting faults in a copy of ptx.cuh.

The emulated driver's usual mode replaces that file, so it sees none of them.
"""

import argparse
import dataclasses
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from check import check
from compiled import is_fused_attention
from interpreted import KERNEL_SOURCES, run_doctor

ARCHITECTURE = 86
FAILED_SELF_TEST = "failed its check on this GPU"


@dataclass
class Fault:
    name: str
    sound: str
    faulty: str
    # A part of the message that must report it.
    message: str


WRONG_PTX = [
    Fault("the halves of a bf16 pair are swapped", '"f"(high), "f"(low)', '"f"(low), "f"(high)', "; expected"),
    Fault("mma's fragments are out of order", "{%4, %5, %6, %7}", "{%4, %6, %5, %7}", FAILED_SELF_TEST),
    Fault("ldmatrix does not transpose", ".x4.trans.", ".x4.", FAILED_SELF_TEST),
    Fault("a wait spares one group too many", '"n"(PENDING)', '"n"(PENDING + 1)', "a wait is missing"),
    Fault("an instruction has an unknown modifier", "cvt.rn.bf16x2", "cvt.rn.relu.bf16x2", ".relu is not known"),
]

# This copy is right, but it is not asynchronous.
ASYNCHRONOUS_COPY = '"cp.async.cg.shared.global [%0], [%1], 16, %2;"'
SYNCHRONOUS_COPY = (
    '"{ .reg .b64 a, b; .reg .pred p; setp.ne.u32 p, %2, 0; mov.b64 a, 0; mov.b64 b, 0;"'
    '"@p ld.global.v2.b64 {a, b}, [%1]; st.shared.v2.b64 [%0], {a, b}; }"'
)

# Nothing launches this kernel, and its 64 values cannot stay in the 40 registers that its bounds allow.
# Its name is that of a grouped product, but it does not use the tensor cores.
IDLE_KERNEL = """
extern "C" __global__ void __launch_bounds__(768, 2) grouped_planted(float* x, int turns) {
  x += 64 * threadIdx.x;
  float kept[64];
  EACH(i, 64) kept[i] = x[i];
  for (int turn = 0; turn < turns; turn++) EACH(i, 64) kept[i] *= kept[(i + 1) % 64];
  EACH(i, 64) x[i] = kept[i];
}
"""


def plant(folder: Path, sound: str, faulty: str) -> Path:
    """Copies the kernels into `folder` with one change to ptx.cuh, and returns where they are."""
    sources = Path(shutil.copytree(KERNEL_SOURCES, folder / "kernels"))
    text = (sources / "ptx.cuh").read_text()
    if sound not in text:
        sys.exit(f"ptx.cuh no longer has {sound}; update {__file__}")
    (sources / "ptx.cuh").write_text(text.replace(sound, faulty))
    return sources


def report(name: str, message: str, faults: list[str]) -> bool:
    """Prints whether one of `faults` has the `message`, and returns that."""
    for fault in faults:
        if message in fault:
            print(f"caught  {name}: {fault}", flush=True)
            return True
    print(f"MISSED  {name}: nothing says {message!r} in {faults}", flush=True)
    return False


def catches_wrong_ptx(fthost: Path, fault: Fault) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        sources = plant(Path(scratch), fault.sound, fault.faulty)
        run = run_doctor(fthost, ARCHITECTURE, sources, Path(scratch), keep_compiled=False)
    return report(fault.name, fault.message, run.faults)


def catches_slow_code(fthost: Path) -> bool:
    """Breaks each rule for compiled code. None of that changes a result, so one run serves for all."""
    with tempfile.TemporaryDirectory() as scratch:
        sources = plant(Path(scratch), ASYNCHRONOUS_COPY, SYNCHRONOUS_COPY)
        with (sources / "elementwise.cu").open("a") as source:
            source.write(IDLE_KERNEL)
        verdict = check(fthost, ARCHITECTURE, sources)
    # No source can change a launch. Two blocks with half of the shared memory each leave none for the driver.
    attention = next(kernel for kernel in verdict.kernels if is_fused_attention(kernel.name))
    too_large = dataclasses.replace(attention.launches[0], threads=128, shared_bytes=50 << 10)
    crowded = dataclasses.replace(attention, launches=[too_large])
    caught = [
        report("copies are synchronous", "has no asynchronous copy", verdict.faults),
        report("a kernel is never launched", "planted was never launched", verdict.faults),
        report("a kernel spills", "planted spills", verdict.faults),
        report("a grouped product avoids the tensor cores", "planted has no tensor-core product", verdict.faults),
        report("a block takes too much shared memory", "fits only 4 warps", crowded.faults()),
    ]
    return all(caught)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fthost", type=Path, required=True)
    fthost = parser.parse_args().fthost.resolve()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        trials = [pool.submit(catches_slow_code, fthost)]
        trials += [pool.submit(catches_wrong_ptx, fthost, fault) for fault in WRONG_PTX]
    return all(trial.result() for trial in trials)


if __name__ == "__main__":
    sys.exit(not main())
