"""Write schedules.jsonl: the learning rates that transformers gives for some configs. Run it in this folder."""

import json
from pathlib import Path

import torch
from transformers import get_scheduler

STEPS = 12
RATE = 0.01
SCHEDULES = [
    ("linear", {}),
    ("cosine", {"num_cycles": 1.5}),
    ("constant_with_warmup", {}),
    ("cosine_with_restarts", {"num_cycles": 2}),
    ("cosine_with_min_lr", {"min_lr": None, "min_lr_rate": 0.1}),
    ("cosine_warmup_with_min_lr", {"min_lr": 0.001}),
    ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.2, "warmup_lr_rate": 0.1, "num_cycles": 1}),
    ("polynomial", {"power": 2, "lr_end": 0.001}),
    ("inverse_sqrt", {"timescale": 5}),
    ("warmup_stable_decay", {"num_decay_steps": 4, "decay_type": "linear"}),
    ("warmup_stable_decay", {"num_decay_steps": 20, "warmup_type": "cosine", "min_lr_ratio": 0.1}),
    ("warmup_stable_decay", {"num_decay_steps": 5, "num_stable_steps": 2, "warmup_type": "1-sqrt", "num_cycles": 1}),
    ("warmup_stable_decay", {"num_decay_steps": 6, "num_stable_steps": 1, "decay_type": "1-sqrt", "min_lr_ratio": 0.2}),
]


def rates(name, arguments, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=RATE)
    scheduler = get_scheduler(name, optimizer, warmup, STEPS, arguments)
    for _ in range(STEPS):
        yield round(scheduler.get_last_lr()[0], 14)
        optimizer.step()
        scheduler.step()


def main():
    lines = []
    for name, arguments in SCHEDULES:
        for warmup in (0, 3):
            config = {
                "model_name_or_path": "model",
                "learning_rate": RATE,
                "max_steps": STEPS,
                "warmup_steps": warmup,
                "lr_scheduler_type": name,
                "lr_scheduler_kwargs": arguments,
            }
            lines.append(json.dumps({"config": config, "rates": list(rates(name, arguments, warmup))}) + "\n")
    Path("schedules.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
