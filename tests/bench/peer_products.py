"""Print PyTorch's best rate of matrix products in each type, in GFLOP/s, as JSON."""

import json
import time

import torch


def rate(rows: int, inner: int, cols: int, dtype: torch.dtype) -> float:
    """The best of some spells of a fifth of a second."""
    x, weight, rates = torch.randn(rows, inner).to(dtype), torch.randn(cols, inner).to(dtype), []
    for _ in range(3):
        started, count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < 0.2:
            x @ weight.T
            count += 1
        rates.append(2e-9 * rows * inner * cols * count / seconds)
    return max(rates)


SHAPES = [(512, 576, 1536), (1024, 1536, 576), (2048, 2048, 2048)]
TYPES = {"PyTorch f32": torch.float32, "PyTorch bf16": torch.bfloat16}
print(json.dumps({name: max(rate(*shape, dtype) for shape in SHAPES) for name, dtype in TYPES.items()}))
