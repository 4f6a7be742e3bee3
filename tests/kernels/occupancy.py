"""Works out how many warps of a kernel fit a multiprocessor, by the rules of NVIDIA's cuda_occupancy.h."""

from dataclasses import dataclass

LANES = 32
# A multiprocessor's registers are split among four partitions, and each warp takes all of its own from one of them.
PARTITIONS = 4
REGISTERS_PER_PARTITION = 16384
REGISTER_GRANULE = 256
SHARED_GRANULE = 128
# The driver takes this much shared memory in each block for itself.
RESERVED_SHARED_BYTES = 1024


@dataclass(frozen=True)
class Multiprocessor:
    warps: int
    blocks: int
    shared_bytes: int


# These are the architectures that are checked: RTX 30, H100 and RTX 50.
MULTIPROCESSORS = {
    86: Multiprocessor(warps=48, blocks=16, shared_bytes=100 << 10),
    90: Multiprocessor(warps=64, blocks=32, shared_bytes=228 << 10),
    120: Multiprocessor(warps=48, blocks=24, shared_bytes=100 << 10),
}


def round_up(value: int, granule: int) -> int:
    return (value + granule - 1) // granule * granule


def resident_warps(architecture: int, registers: int, threads: int, shared_bytes: int) -> int:
    """Takes the registers of a thread, and the threads and the shared memory of a block."""
    limits = MULTIPROCESSORS[architecture]
    block_warps = round_up(threads, LANES) // LANES
    warps_by_registers = PARTITIONS * (REGISTERS_PER_PARTITION // round_up(registers * LANES, REGISTER_GRANULE))
    blocks_by_warps = min(limits.warps, warps_by_registers) // block_warps
    blocks_by_shared = limits.shared_bytes // round_up(shared_bytes + RESERVED_SHARED_BYTES, SHARED_GRANULE)
    return block_warps * min(limits.blocks, blocks_by_warps, blocks_by_shared)
