"""Compares the losses and gradient norms of two runs that should differ only in their rounding."""

from typing import Any

from .check import Check

# The most that a loss may differ, and a gradient's norm as a share of itself, in each precision.
F32_LIMIT = 5e-4
BF16_LIMIT = 6e-2


def compare_steps(check: Check, name: str, steps: list[Any], expected_steps: list[Any], limit: float) -> None:
    pairs = list(zip(steps, expected_steps, strict=True))
    loss_errors = [abs(step["loss"] - expected["loss"]) for step, expected in pairs]
    norm_errors = [abs(step["grad_norm"] / expected["grad_norm"] - 1) for step, expected in pairs]
    figures = {"loss_error": max(loss_errors), "grad_norm_error": max(norm_errors), "limit": limit}
    check.record(name, figures, f"{name}: losses within {max(loss_errors):.1e}, norms within {max(norm_errors):.1e}")
    # `max` can pass over a NaN, and this cannot.
    is_within = all(error < limit for error in loss_errors + norm_errors)
    check.expect(is_within, f"{name}: the steps differ by more than {limit}")
