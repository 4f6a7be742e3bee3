"""Trains each reference family, and compares its steps with LLaMA-Factory's."""

import json

from .. import Failure, fthost
from ..check import Check
from ..steps import BF16_LIMIT, F32_LIMIT, compare_steps


def run(check: Check) -> None:
    folders = sorted(path.parent for path in fthost.REFERENCE.glob(f"{check.workload.parity_families}/train.yaml"))
    check.expect(bool(folders), f"{fthost.REFERENCE} holds no reference data")
    for folder in folders:
        expected = json.loads((folder / "expected.json").read_text())["llamafactory"]["steps"]
        for precision, limit in [("f32", F32_LIMIT), ("bf16", BF16_LIMIT)]:
            name = f"{folder.name} in {precision}"
            try:
                report = fthost.train(check, folder, {"bf16": precision == "bf16"})
            except Failure as failure:
                if check.is_out_of_time():
                    raise
                check.fail(f"{name}: {failure}")
                continue
            compare_steps(check, name, report["log_history"], expected, limit)
            for notice in fthost.unexpected_notices(report):
                check.fail(f"{name}: {notice}")
