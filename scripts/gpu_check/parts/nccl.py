"""Trains on two GPUs and on one, with the same rows in each step."""

from .. import MIB, Unavailable, fthost
from ..check import Check
from ..steps import F32_LIMIT, compare_steps

TWO_DEVICES = "cuda:0,cuda:1"


def run(check: Check) -> None:
    if check.gpu.visible_count < 2:
        raise Unavailable("NCCL, because there is only one GPU")
    folder = fthost.REFERENCE / "head64"
    expected = fthost.train(check, folder, {})["log_history"]
    for name, variables in [("through NCCL", {}), ("through the host", {"FTHOST_NCCL": "0"})]:
        report = fthost.train(check, folder, {"per_device_train_batch_size": 1}, None, TWO_DEVICES, **variables)
        compare_steps(check, name, report["log_history"], expected, F32_LIMIT)
        sizes = f"at most {report['peak_bytes'] // MIB} MiB of {report['planned_bytes'] // MIB} planned"
        check.record(f"{name}, memory", report["devices"], f"{name}: {sizes}", is_headline=True)
        # A fallback from NCCL to the host gives a notice, and so does a charge above the plan.
        for notice in fthost.unexpected_notices(report):
            check.fail(f"{name}: {notice}")
