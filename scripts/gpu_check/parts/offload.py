"""Checks that offloading changes no bit of a result, so that no copy races with the arithmetic, and times it.

Plans round alike only if their micro-batches and chunks are equal, and each kind of offloading may choose other ones.
A tolerance that covered this would also hide a race that spoils a few values. So each kind runs on its leanest plan,
where those sizes are the same for all, and the results must be equal bit for bit. Each also runs on the plan that it
would choose, and that result must equal those of all plans that round like it.
"""

import hashlib
import json
import shutil
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .. import MIB, fthost, random_model
from ..check import Check
from ..memory import MemoryMeter

KINDS = ["none", "activations", "all"]
STEPS = 3


@dataclass(frozen=True)
class Outcome:
    name: str
    log_history: list[Any]
    adapter_hash: str


def rounding(plan: Any) -> str:
    """Returns all of a plan that decides its rounding. A recomputed layer gives the same bits as a kept one."""
    return json.dumps({key: value for key, value in plan["strategy"].items() if key != "kept_layers"}, sort_keys=True)


def train(check: Check, folder: Path, name: str, keys: fthost.Keys, plan: Any) -> Outcome:
    meter = MemoryMeter(check)
    report = fthost.train(check, folder, keys, meter)
    adapter = Path(report["output_dir"], "adapter_model.safetensors").read_bytes()
    outcome = Outcome(name, report["log_history"], hashlib.sha256(adapter).hexdigest())
    figures = {
        "tokens_per_second": report["tokens_per_second"],
        "strategy": plan["strategy"],
        "log_history": outcome.log_history,
        "adapter_sha256": outcome.adapter_hash,
    }
    check.record(name, figures, f"{name}: {report['tokens_per_second']:.0f} tokens/s", is_headline=True)
    meter.judge(f"{name}, memory", plan, report["planned_bytes"], report["peak_bytes"])
    check.expect(report["planned_bytes"] == plan["planned_bytes"], f"{name}: the run did not take the expected plan")
    return outcome


def run(check: Check) -> None:
    workload = check.workload
    job = check.preparation.job_folder()
    folder = check.scratch / "job"
    random_model.link_first_layers(folder / "model", job / "model", workload.shape, workload.offload_layers)
    shallow = replace(workload.shape, num_hidden_layers=workload.offload_layers)
    random_model.write_adapter(folder / "adapter", shallow, workload.lora_rank, threading.Event())
    for file in ["train.yaml", "rows.json"]:
        shutil.copy(job / file, folder)

    leanest_runs = []
    chosen_runs = []
    for kind in KINDS:
        keys: fthost.Keys = {"offload": kind, "max_steps": STEPS}
        chosen = fthost.plan(check, folder, keys)
        # Plans are whole MiB, so at a small size this budget may also hold a wider one. One row a step rules that out.
        pinned_keys = keys | {"memory_budget": f"{chosen['leanest_bytes'] // MIB}MiB", "per_device_train_batch_size": 1}
        leanest = fthost.plan(check, folder, pinned_keys)
        leanest_runs.append((f"offload={kind}, leanest plan", pinned_keys, leanest))
        if chosen["strategy"] != leanest["strategy"]:
            chosen_runs.append((f"offload={kind}, chosen plan", keys, chosen))
    roundings = {rounding(plan) for _, _, plan in leanest_runs}
    check.expect(len(roundings) == 1, f"the leanest plans round differently, so a race could hide: {sorted(roundings)}")

    for runs in [leanest_runs, chosen_runs]:
        first_outcomes: dict[str, Outcome] = {}
        for name, keys, plan in runs:
            outcome = train(check, folder, name, keys, plan)
            first = first_outcomes.setdefault(rounding(plan), outcome)
            is_equal = outcome.log_history == first.log_history and outcome.adapter_hash == first.adapter_hash
            check.expect(is_equal, f"the results of {name} and {first.name} differ, although their plans round alike")
