"""The work that needs only the processor: writing the model, and importing PyTorch. It runs beside the first parts."""

import json
import os
import shutil
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from . import HOME, Failure, random_model
from .processes import Process
from .workload import Workload

# The scratch folder needs this much room besides the weights, for the adapters that runs save.
SPARE_BYTES = 2 << 30


def write_job(folder: Path, workload: Workload, stop: threading.Event) -> None:
    """Writes the model, its adapter, the rows of one step, and a train.yaml that names them."""
    shape = workload.shape
    needed = random_model.weight_bytes(shape) + (SPARE_BYTES if workload.is_full_size else 0)
    free = shutil.disk_usage(folder.parent).free
    if free < needed:
        raise Failure(f"the model needs {needed / 1e9:.0f} GB in TMPDIR, which has {free / 1e9:.0f}; set it elsewhere")
    random_model.write_model(folder / "model", shape, stop)
    random_model.write_adapter(folder / "adapter", shape, workload.lora_rank, stop)

    rows = [
        {"instruction": random_model.to_text(ids[:1]), "output": random_model.to_text(ids[1:])}
        for ids in random_model.random_ids(shape, workload.rows, workload.row_len)
    ]
    config = {
        "model_name_or_path": "model",
        "adapter_name_or_path": "adapter",
        "do_train": True,
        "dataset": "rows.json",
        "template": "empty",
        "bf16": True,
        "cutoff_len": workload.row_len,
        "per_device_train_batch_size": workload.rows,
        "max_steps": workload.steps,
        "learning_rate": 1e-4,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
    }
    (folder / "rows.json").write_text(json.dumps(rows))
    (folder / "train.yaml").write_text(json.dumps(config))


def peer_environment(gpu_uuid: str) -> dict[str, str]:
    """Shows the peer the GPU that fthost uses. PyTorch cannot use the emulated driver, so there it gets no GPU."""
    folders = [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    real_folders = [folder for folder in folders if not Path(folder, "libemulated-cuda.so").exists()]
    return os.environ | {
        "LD_LIBRARY_PATH": ":".join(real_folders),
        "CUDA_VISIBLE_DEVICES": gpu_uuid if real_folders == folders else "",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }


class Preparation:
    def __init__(self, scratch: Path, deadline: float) -> None:
        self._scratch = scratch
        self._folder = scratch / "job"
        self._deadline = deadline
        self._stop = threading.Event()
        self._writer = ThreadPoolExecutor(1)
        self._job: Future[None] | None = None
        # Each part gets a peer of its own, because only a process's exit frees all that it took of the GPU.
        self._peers: list[Process] = []
        self._late_peers: list[Process] = []

    def start_job(self, workload: Workload) -> None:
        self._job = self._writer.submit(write_job, self._folder, workload, self._stop)

    def start_peer(self, gpu_uuid: str, log: Path) -> None:
        """Starts a process that imports PyTorch, prints a line, and then waits without touching the GPU."""
        # A script's folder is searched for modules. A copy keeps ours from hiding those that PyTorch imports.
        script = shutil.copy(HOME / "gpu_check/peer.py", self._scratch / f"peer-{len(self._peers)}.py")
        self._peers.append(Process([sys.executable, script], self._scratch, peer_environment(gpu_uuid), log))

    def is_done(self) -> bool:
        is_written = self._job is None or self._job.done()
        return is_written and all(peer.has_output() for peer in self._peers)

    def wait(self) -> None:
        """Returns once nothing runs in the background. What is not done by the deadline is stopped."""
        while not self.is_done() and time.monotonic() < self._deadline:
            time.sleep(0.05)
        self._stop.set()
        self._late_peers += [peer for peer in self._peers if not peer.has_output()]
        for peer in self._late_peers:
            peer.kill()
        self._writer.shutdown()

    def job_folder(self) -> Path:
        """Returns the folder that `write_job` has filled, or raises the error that it met."""
        assert self._job, "a part that uses the model must say so in PARTS"
        self._job.result()
        return self._folder

    def take_peer(self) -> Process:
        """Returns a peer whose first line has not been read yet. The caller must end it."""
        assert self._peers, "a part that uses a peer must say so in PARTS"
        peer = self._peers.pop()
        if peer in self._late_peers:
            raise Failure("the peer did not import PyTorch in time; a longer --time-limit gives it more")
        return peer

    def close(self) -> None:
        self._stop.set()
        for peer in self._peers:
            peer.kill()
        self._writer.shutdown()
