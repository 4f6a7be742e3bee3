// What the stand-ins for the driver, cuBLAS, NVRTC, NVML and NCCL share. They are one library under five names.
#pragma once
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "kernel_api.h"

#define API extern "C" __attribute__((visibility("default")))

// The values of CUresult.
enum Result : int {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NOT_INITIALIZED = 3,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  INVALID_IMAGE = 200,
  INVALID_CONTEXT = 201,
  NO_BINARY_FOR_GPU = 209,
  INVALID_HANDLE = 400,
  NOT_FOUND = 500,
  ILLEGAL_ADDRESS = 700,
  MISALIGNED_ADDRESS = 716,
  LAUNCH_FAILED = 719,
};

// machine.cpp: the GPUs, and what is shared between processes through EMULATED_CUDA_STATE.

struct Gpu {
  int major, minor;
  uint64_t total;
  // The bytes that are used by programs that are not emulated.
  uint64_t used;
  std::string uuid;
};

struct Charge {
  unsigned pid;
  uint64_t bytes;
};

// What becomes of the work that a program enqueues. EMULATED_CUDA_MODE chooses.
enum class Mode {
  // The kernels' sources are compiled as C++ and run.
  SOURCE,
  // The real NVRTC compiles the kernels, and their PTX is interpreted.
  PTX,
  // Calls are checked and traced, but nothing is computed, and no memory stands behind the GPU's addresses.
  COUNT,
};

Mode mode();
std::filesystem::path state(const std::string& name);
const std::vector<Gpu>& gpus();
std::vector<Charge> charges(const Gpu& gpu);
uint64_t free_bytes(const Gpu& gpu);
void set_own_charge(const Gpu& gpu, uint64_t bytes);
// Appends "PID EVENT" to the file `events`.
void record(const std::string& event);
// Appends a line to the file that EMULATED_CUDA_TRACE names, if it is set.
void trace(const char* format, ...) __attribute__((format(printf, 1, 2)));
// Returns the error that the file `fault` asks of this call, or zero.
int injected_fault(const char* call);
// Prints why a call is refused, and returns `code`.
int refuse(int code, const char* format, ...) __attribute__((format(printf, 2, 3)));

// driver.cpp

// Returns zero if the calling thread has a context that is in order.
int check_context();
bool is_device_memory(const void* start, size_t bytes);
// Charges the GPU for memory that a library allocates by itself.
int charge_besides(uint64_t bytes);
// The sticky error: a fault in a kernel makes every later call in the context fail.
extern int sticky;

#define TRY(status) \
  if (int failed = (status)) return failed
#define ENTER()         \
  TRY(check_context()); \
  TRY(injected_fault(__func__))

// streams.cpp

bool is_stream(void* stream);
// Work runs only when it is waited for, which is as late as a real GPU may run it. Mode::COUNT drops it.
void enqueue(void* stream, std::function<int()> work);
int drain_all();

// nvrtc.cpp and real_nvrtc.cpp

// A file to compile, and the headers that it may include, by name.
struct Source {
  std::string name, text;
  std::map<std::string, std::string> headers;
};

// Has the real NVRTC compile a source. It returns nothing if that fails, and `log` then says why.
std::optional<std::string> compile_to_ptx(const Source& source, std::vector<std::string> options, std::string& log);

// What NVRTC's stand-in passes off as a cubin. The code follows it, which is a shared library or the text of PTX.
struct Image {
  char magic[8];
  int major, minor;
  uint64_t code_bytes;
};
constexpr char IMAGE_MAGIC[8] = "emucuda";

// threads.cpp

struct Launch {
  std::string name;
  const Kernel* kernel;
  Dim3 grid, block;
  unsigned shared_bytes;
  std::vector<std::vector<char>> arguments;
};

int run(Launch& launch);
