"""Reads a GPU's name and memory through NVML, as `nvidia-smi` does. It opens no context."""

import ctypes
import os

from . import Failure

SUCCESS = 0
# NVML gives this as a process's memory where it cannot tell, as under WSL2.
VALUE_NOT_AVAILABLE = 2**64 - 1
TEXT_BYTES = 96
MAX_PROCESSES = 256


class Memory(ctypes.Structure):
    """This is `nvmlMemory_v2_t`."""

    _fields_ = [
        ("version", ctypes.c_uint),
        ("total", ctypes.c_ulonglong),
        ("reserved", ctypes.c_ulonglong),
        ("free", ctypes.c_ulonglong),
        ("used", ctypes.c_ulonglong),
    ]


class ProcessInfo(ctypes.Structure):
    """This is `nvmlProcessInfo_t`."""

    _fields_ = [
        ("pid", ctypes.c_uint),
        ("used", ctypes.c_ulonglong),
        ("gpu_instance", ctypes.c_uint),
        ("compute_instance", ctypes.c_uint),
    ]


class Gpu:
    """The GPU that fthost calls `cuda:0`: the first of `CUDA_VISIBLE_DEVICES`, or else the machine's first."""

    def __init__(self) -> None:
        try:
            self._nvml = ctypes.CDLL("libnvidia-ml.so.1")
        except OSError as error:
            raise Failure(f"no NVIDIA driver was found ({error}); run this on a machine with a GPU") from None
        if (status := self._nvml.nvmlInit_v2()) != SUCCESS:
            raise Failure(f"the NVIDIA driver does not answer (NVML's error {status}); see what nvidia-smi says")
        count = ctypes.c_uint()
        self._nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count.value)))).split(",")
        # The number of GPUs that fthost is allowed to use, with this one.
        self.visible_count = len(visible)
        self._handle = self._find(visible[0].strip(), count.value)
        self.uuid = self._text("nvmlDeviceGetUUID", self._handle)
        self.name = self._text("nvmlDeviceGetName", self._handle)
        self.driver_version = self._text("nvmlSystemGetDriverVersion")

    def _find(self, entry: str, count: int) -> ctypes.c_void_p:
        """`entry` is a GPU's number, or the beginning of its UUID."""
        for index in range(count):
            handle = ctypes.c_void_p()
            if self._nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)) != SUCCESS:
                continue
            uuid = self._text("nvmlDeviceGetUUID", handle)
            if entry == str(index) or (entry.startswith("GPU-") and uuid.startswith(entry)):
                return handle
        raise Failure(f"none of the driver's {count} GPUs is {entry!r}; check CUDA_VISIBLE_DEVICES")

    def _text(self, function: str, *arguments: ctypes.c_void_p) -> str:
        text = ctypes.create_string_buffer(TEXT_BYTES)
        status = getattr(self._nvml, function)(*arguments, text, TEXT_BYTES)
        return text.value.decode(errors="replace") if status == SUCCESS else "unknown"

    def used_bytes(self) -> int | None:
        """Returns the memory that all processes use together. An integrated GPU does not tell."""
        memory = Memory(version=ctypes.sizeof(Memory) | 2 << 24)
        status = self._nvml.nvmlDeviceGetMemoryInfo_v2(self._handle, ctypes.byref(memory))
        return int(memory.used) if status == SUCCESS else None

    def charges(self) -> dict[int, int]:
        """Returns the bytes that the driver charges to each pid. In a container, the pids are those outside of it."""
        count = ctypes.c_uint(MAX_PROCESSES)
        processes = (ProcessInfo * MAX_PROCESSES)()
        if self._nvml.nvmlDeviceGetComputeRunningProcesses_v3(self._handle, ctypes.byref(count), processes) != SUCCESS:
            return {}
        return {entry.pid: entry.used for entry in processes[: count.value] if entry.used != VALUE_NOT_AVAILABLE}
