"""Calls `run_exp` in a loop. Each call gives back all the memory that it took."""

import sys

from fthost import budget, load_config, run_exp

config = load_config(sys.argv[1] if len(sys.argv) > 1 else "train.yaml")
for call in range(1, 6):
    report = run_exp(args=config)
    loss = "NaN" if report.train_loss is None else f"{report.train_loss:.4f}"
    peak, planned, held = report.peak_bytes >> 20, report.planned_bytes >> 20, budget().held_bytes
    print(f"call {call}: loss {loss}, peak {peak} of {planned} MiB planned, {held} bytes held afterwards")
