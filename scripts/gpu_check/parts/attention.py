"""Gives the TFLOP/s of the fused attention kernels, for each head size and for short and long rows."""

import threading
from dataclasses import asdict

from .. import random_model
from ..check import Check
from ..profiler import Profile, Profiler, examples
from ..workload import Shape, Workload

# The head sizes that must have fused kernels, and how those kernels' names begin.
HEAD_DIMS = [64, 96, 128, 256]
KERNEL_PREFIX = "attention_"
# Qwen3-8B has this many query heads for each key head.
GROUP_SIZE = 4
# As in the FlashAttention papers, the backward counts as five products where the forward has two. Work that a kernel
# repeats is not counted.
BACKWARD_FLOPS_FACTOR = 2.5


def forward_flops(shape: Shape, rows: int, row_len: int) -> int:
    """Counts QKᵀ and PV in every layer, over the pairs of a query and a key that the causal mask leaves."""
    pairs = rows * row_len * (row_len + 1) // 2
    return 4 * shape.head_dim * pairs * shape.num_attention_heads * shape.num_hidden_layers


def model_shape(workload: Workload, head_dim: int) -> Shape:
    """Returns a model that is little but attention. It has enough layers for times that are given to 0.1 ms."""
    key_heads = max(workload.attention_width // (GROUP_SIZE * head_dim), 1)
    return Shape(
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=12 if workload.is_full_size else 1,
        num_attention_heads=GROUP_SIZE * key_heads,
        num_key_value_heads=key_heads,
        head_dim=head_dim,
        vocab_size=320,
    )


def attention_kernels(profile: Profile) -> Profile:
    return {name: kernel for name, kernel in profile.items() if name.startswith(KERNEL_PREFIX)}


def time_rows(check: Check, profiler: Profiler, shape: Shape, row_count: int, row_len: int) -> None:
    name = f"heads of {shape.head_dim}, rows of {row_len}"
    rows = examples(random_model.random_ids(shape, row_count, row_len))
    # A call that only scores tells the forward's kernels from the backward's, whatever their names.
    forward = attention_kernels(profiler.profile(["log_probs", rows]))
    both = attention_kernels(profiler.profile(["forward_backward", rows]))
    backward = {kernel: time for kernel, time in both.items() if kernel not in forward}

    flops = forward_flops(shape, row_count, row_len)
    passes = [("forward", forward, flops), ("backward", backward, BACKWARD_FLOPS_FACTOR * flops)]
    figures: dict[str, object] = {"heads": shape.num_attention_heads, "rows": row_count}
    rates = []
    for direction, kernels, work in passes:
        milliseconds = sum(time.milliseconds for time in kernels.values())
        if not milliseconds:
            check.omit(f"{name}, because fthost gave no time for a fused {direction} pass")
            return
        rate = work / milliseconds / 1e9
        times = {kernel: asdict(time) for kernel, time in kernels.items()}
        figures[direction] = {"flops": work, "tflops_per_second": rate, "kernels": times}
        rates.append(f"{direction} {rate:.3g}")
    check.record(name, figures, f"{name}: {', '.join(rates)} TFLOP/s", is_headline=True)


def run(check: Check) -> None:
    row_lens = check.workload.attention_row_lens
    # The leanest plan, which a trainer takes, packs rows into micro-batches of `cutoff_len` tokens.
    cutoff_len = max(row_lens)
    for head_dim in HEAD_DIMS:
        shape = model_shape(check.workload, head_dim)
        folder = check.scratch / f"heads-of-{head_dim}"
        random_model.write_model(folder / "model", shape, threading.Event())
        profiler = Profiler(check, folder, {"model_name_or_path": "model", "bf16": True, "cutoff_len": cutoff_len})
        if attention_kernels(profiler.first_call):
            # Each length gets another number of micro-batches, so that its notices are new.
            for micro_batches, row_len in enumerate(row_lens, start=1):
                time_rows(check, profiler, shape, micro_batches * cutoff_len // row_len, row_len)
        else:
            check.fail(f"no fused kernel ran for heads of {head_dim}")
        profiler.guest.close()
