// A stand-in for NVML. Like the real one, it lists every GPU that it can reach, whatever CUDA_VISIBLE_DEVICES says.
#include <cstring>

#include "emulator.h"

enum Status : int {
  OK = 0,
  UNINITIALIZED = 1,
  INVALID_ARGUMENT = 2,
  NOT_SUPPORTED = 3,
  INSUFFICIENT_SIZE = 7,
  VERSION_MISMATCH = 25,
  UNKNOWN = 999,
};

struct Memory {
  unsigned version;
  unsigned long long total, reserved, free, used;
};

struct Process {
  unsigned pid;
  unsigned long long used;
  unsigned gpu_instance, compute_instance;
};

static int users;

static bool is_set_to(const char* variable, const std::string& value) {
  return getenv(variable) && getenv(variable) == value;
}

// Under EMULATED_CUDA_CONFINED, as in a Slurm step's cgroup, a process reaches only the GPU whose UUID it was given.
static std::vector<const Gpu*> reachable_gpus() {
  std::vector<const Gpu*> reachable;
  for (const Gpu& gpu : gpus()) {
    if (!getenv("EMULATED_CUDA_CONFINED") || is_set_to("CUDA_VISIBLE_DEVICES", gpu.uuid)) reachable.push_back(&gpu);
  }
  return reachable;
}

static int give(const std::string& text, char* to, unsigned room) {
  if (!users) return UNINITIALIZED;
  return text.size() < room ? (strcpy(to, text.c_str()), OK) : INSUFFICIENT_SIZE;
}

API int nvmlInit_v2() {
  static std::vector<char> own_memory;
  if (const char* mib = getenv("EMULATED_CUDA_NVML_MIB")) own_memory.assign(size_t(atoi(mib)) << 20, 1);
  users++;
  return OK;
}

API int nvmlShutdown() { return users ? (users--, OK) : UNINITIALIZED; }
API int nvmlSystemGetDriverVersion(char* version, unsigned room) { return give("emulated", version, room); }
API int nvmlDeviceGetCount_v2(unsigned* count) { return *count = reachable_gpus().size(), users ? OK : UNINITIALIZED; }
API int nvmlDeviceGetUUID(const Gpu* gpu, char* uuid, unsigned room) { return give(gpu->uuid, uuid, room); }
// An emulated GPU has no device file, and no partitions.
API int nvmlDeviceGetMinorNumber(const Gpu*, unsigned*) { return NOT_SUPPORTED; }
API int nvmlDeviceGetMigMode(const Gpu*, unsigned*, unsigned*) { return NOT_SUPPORTED; }

API int nvmlDeviceGetHandleByIndex_v2(unsigned index, const Gpu** gpu) {
  if (!users) return UNINITIALIZED;
  std::vector<const Gpu*> reachable = reachable_gpus();
  return index < reachable.size() ? (*gpu = reachable[index], OK) : INVALID_ARGUMENT;
}

API int nvmlDeviceGetName(const Gpu* gpu, char* name, unsigned room) {
  if (is_set_to("EMULATED_CUDA_NVML_FAULT", "name")) return give("\xf8\x95\xa0", name, room);
  return give("Emulated sm_" + std::to_string(10 * gpu->major + gpu->minor), name, room);
}

API int nvmlDeviceGetCudaComputeCapability(const Gpu* gpu, int* major, int* minor) {
  return *major = gpu->major, *minor = gpu->minor, OK;
}

API int nvmlDeviceGetMemoryInfo_v2(const Gpu* gpu, Memory* memory) {
  if (memory->version != (sizeof(Memory) | 2 << 24)) return VERSION_MISMATCH;
  if (is_set_to("EMULATED_CUDA_NVML_FAULT", "integrated")) return NOT_SUPPORTED;
  if (is_set_to("EMULATED_CUDA_NVML_FAULT", "memory")) return UNKNOWN;
  uint64_t free = free_bytes(*gpu);
  *memory = {memory->version, gpu->total, 0, free, gpu->total - free};
  return OK;
}

API int nvmlDeviceGetComputeRunningProcesses_v3(const Gpu* gpu, unsigned* count, Process* processes) {
  std::vector<Charge> all = charges(*gpu);
  if (is_set_to("EMULATED_CUDA_CONTAINER", "unlisted")) all.clear();
  unsigned room = *count;
  *count = all.size();
  if (room < all.size()) return INSUFFICIENT_SIZE;
  // In a container, pids are the host's, and match none inside.
  unsigned shift = getenv("EMULATED_CUDA_CONTAINER") ? 1 << 24 : 0;
  for (Charge charge : all) *processes++ = {charge.pid + shift, charge.bytes, ~0u, ~0u};
  return OK;
}
