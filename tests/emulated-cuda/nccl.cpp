// A stand-in for NCCL's all-reduce of floats, through files in the state folder.
#include <unistd.h>

#include <cstring>
#include <fstream>

#include "emulator.h"

namespace fs = std::filesystem;

constexpr int UNHANDLED_CUDA_ERROR = 1, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, FLOAT32 = 7, SUM = 0;
constexpr uint64_t COMMUNICATOR_BYTES = 200 << 20;

#define REQUIRE(condition) \
  if (!(condition)) return refuse(INVALID_ARGUMENT, "%s: expected %s", __func__, #condition)

static bool is_set_to(const char* variable, const std::string& value) {
  return getenv(variable) && getenv(variable) == value;
}

static bool has_fault(const char* name) { return is_set_to("EMULATED_CUDA_NCCL_FAULT", name); }

// Ranks reach each other's GPUs directly, unless they are told not to.
static bool uses_p2p() { return !is_set_to("NCCL_P2P_DISABLE", "1"); }

static int hang() {
  for (;;) pause();
}

struct UniqueId {
  char internal[128];
};

struct Communicator {
  fs::path folder;
  int rank, size;
  long round = 0;

  fs::path file(long of_round, int of_rank) { return folder / (std::to_string(of_round) + "-" + std::to_string(of_rank)); }

  // Like the real NCCL, this waits for ever for a rank that is gone.
  void sum(const float* values, float* totals, size_t count) {
    fs::path draft = folder / std::to_string(rank);
    std::ofstream(draft).write(reinterpret_cast<const char*>(values), count * sizeof(float));
    fs::rename(draft, file(++round, rank));
    std::vector<float> addend(count);
    std::fill_n(totals, count, 0.0f);
    for (int peer = size - 1; peer >= 0; peer--) {
      while (!fs::exists(file(round, peer))) usleep(1000);
      std::ifstream(file(round, peer)).read(reinterpret_cast<char*>(addend.data()), count * sizeof(float));
      for (size_t i = 0; i < count; i++) totals[i] += addend[i];
    }
    fs::remove(file(round - 1, rank));
  }
};

API const char* ncclGetErrorString(int) { return "an emulated error"; }

API int ncclGetVersion(int* version) {
  *version = 22703;
  return getenv("EMULATED_CUDA_NO_NCCL") ? SYSTEM_ERROR : SUCCESS;
}

API int ncclGetUniqueId(UniqueId* id) {
  memset(id, 0xa5, sizeof *id);
  snprintf(id->internal, sizeof id->internal, "nccl-%d", getpid());
  return SUCCESS;
}

API int ncclCommInitRank(Communicator** communicator, int size, UniqueId id, int rank) {
  REQUIRE(0 <= rank && rank < size && id.internal[127] == char(0xa5));
  if (rank == 1 && has_fault("start-fails")) return SYSTEM_ERROR;
  if (rank == 1 && has_fault("start-hangs")) return hang();
  // A rank cannot map the memory of a GPU that its cgroup hides.
  if (getenv("EMULATED_CUDA_CONFINED") && uses_p2p()) return UNHANDLED_CUDA_ERROR;
  if (charge_besides(COMMUNICATOR_BYTES)) return UNHANDLED_CUDA_ERROR;
  *communicator = new Communicator{state(id.internal), rank, size};
  std::error_code exists;
  fs::create_directory(state(id.internal), exists);
  (*communicator)->sum(nullptr, nullptr, 0);
  record(uses_p2p() ? "transport p2p" : "transport shm");
  return SUCCESS;
}

API int ncclAllReduce(const float* values, float* totals, size_t count, int type, int op, Communicator* communicator,
                      void* stream) {
  if (check_context()) return UNHANDLED_CUDA_ERROR;
  REQUIRE(type == FLOAT32 && op == SUM && is_stream(stream));
  REQUIRE(is_device_memory(values, count * sizeof(float)) && is_device_memory(totals, count * sizeof(float)));
  record("sum " + std::to_string(count));
  if (has_fault("p2p-hangs") && uses_p2p()) enqueue(stream, hang);
  enqueue(stream, [=] { return communicator->sum(values, totals, count), SUCCESS; });
  return SUCCESS;
}
