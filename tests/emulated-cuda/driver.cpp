// A stand-in for the CUDA driver API, for one GPU in a process.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <memory>
#include <set>

#include "emulator.h"
#include "interpreter/program.h"

// These are the GPU memory that a context takes, and the unit in which allocations are charged.
constexpr uint64_t CONTEXT_BYTES = 400 << 20, GRANULE = 2 << 20;

struct Function {
  std::string name;
  const Kernel* kernel;
  const interpreter::Program* ptx;
  unsigned max_shared = 48 << 10;
};

struct Module {
  // The compiled sources, and the file that they were loaded from. Only Mode::SOURCE has them.
  void* library = nullptr;
  int file = -1;
  // Only Mode::PTX has this.
  interpreter::Program ptx;
  std::map<std::string, Function> functions;
};

using Regions = std::map<const char*, size_t>;

static const Gpu* gpu;
int sticky;
static int retained;
static uint64_t besides;
static thread_local bool is_current;
static Regions device_memory, pinned_memory;
static std::set<void*> modules, functions;

#define REQUIRE(condition, code) \
  if (!(condition)) return refuse(code, "%s: expected %s", __func__, #condition)

static bool contains(const Regions& regions, const void* address, size_t bytes) {
  const char* start = static_cast<const char*>(address);
  auto after = regions.upper_bound(start);
  if (after == regions.begin()) return false;
  auto [base, size] = *--after;
  return bytes <= size && size_t(start - base) <= size - bytes;
}

bool is_device_memory(const void* start, size_t bytes) { return contains(device_memory, start, bytes); }

int check_context() {
  if (!gpu) return NOT_INITIALIZED;
  return retained && is_current ? sticky : refuse(INVALID_CONTEXT, "this thread has no context");
}

static uint64_t charged(size_t bytes) { return (bytes + GRANULE - 1) / GRANULE * GRANULE; }

static void update_charge() {
  uint64_t bytes = retained ? CONTEXT_BYTES + besides : 0;
  for (auto [_, size] : device_memory) bytes += charged(size);
  set_own_charge(*gpu, bytes);
}

int charge_besides(uint64_t bytes) {
  TRY(check_context());
  if (bytes > free_bytes(*gpu)) return OUT_OF_MEMORY;
  besides += bytes;
  update_charge();
  return SUCCESS;
}

// Takes addresses that have no memory behind them.
static char* reserved(Regions& regions, size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  regions[static_cast<char*>(start)] = bytes;
  return static_cast<char*>(start);
}

// The mapping is shared, so that it is not counted as the process's own memory. All ones is a NaN in every float type.
static char* poisoned(Regions& regions, size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  regions[static_cast<char*>(start)] = bytes;
  return static_cast<char*>(memset(start, 0xff, bytes));
}

static int release(Regions& regions, void* start) {
  TRY(drain_all());
  auto found = regions.find(static_cast<char*>(start));
  REQUIRE(found != regions.end(), INVALID_VALUE);
  munmap(start, found->second);
  regions.erase(found);
  update_charge();
  return SUCCESS;
}

API int cuGetErrorName(int code, const char** name) {
  static const std::map<int, const char*> names = {
      {INVALID_VALUE, "invalid argument"},        {OUT_OF_MEMORY, "out of memory"},
      {NO_DEVICE, "no device is detected"},       {ILLEGAL_ADDRESS, "an illegal memory access"},
      {MISALIGNED_ADDRESS, "misaligned address"}, {LAUNCH_FAILED, "unspecified launch failure"},
  };
  *name = names.count(code) ? names.at(code) : "an emulated error";
  return SUCCESS;
}

API int cuGetErrorString(int code, const char** text) { return cuGetErrorName(code, text); }

API int cuDriverGetVersion(int* version) {
  const char* asked = getenv("EMULATED_CUDA_VERSION");
  *version = asked ? atoi(asked) : 13000;
  return SUCCESS;
}

API int cuInit(unsigned flags) {
  REQUIRE(flags == 0, INVALID_VALUE);
  const char* listed = getenv("CUDA_VISIBLE_DEVICES");
  std::string first = listed ? std::string(listed, strcspn(listed, ",")) : "0";
  for (size_t index = 0; index < gpus().size(); index++) {
    if (first == std::to_string(index) || first == gpus()[index].uuid) gpu = &gpus()[index];
  }
  return gpu ? SUCCESS : NO_DEVICE;
}

API int cuDeviceGet(int* device, int ordinal) {
  REQUIRE(gpu, NOT_INITIALIZED);
  REQUIRE(ordinal == 0, INVALID_DEVICE);
  *device = 0;
  return SUCCESS;
}

API int cuDeviceGetAttribute(int* value, int attribute, int device) {
  constexpr int CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76;
  REQUIRE(gpu && device == 0, INVALID_DEVICE);
  REQUIRE(attribute == CAPABILITY_MAJOR || attribute == CAPABILITY_MINOR, INVALID_VALUE);
  *value = attribute == CAPABILITY_MAJOR ? gpu->major : gpu->minor;
  return SUCCESS;
}

API int cuDevicePrimaryCtxRetain(void** context, int device) {
  REQUIRE(gpu && device == 0, INVALID_DEVICE);
  TRY(injected_fault(__func__));
  if (!retained && free_bytes(*gpu) < CONTEXT_BYTES) return OUT_OF_MEMORY;
  if (!retained++) record("context " + std::to_string(gpu - gpus().data()));
  update_charge();
  *context = &retained;
  return SUCCESS;
}

API int cuDevicePrimaryCtxRelease_v2(int device) {
  REQUIRE(retained && device == 0, INVALID_CONTEXT);
  retained--;
  update_charge();
  return SUCCESS;
}

API int cuCtxSetCurrent(void* context) {
  REQUIRE(!context || (retained && context == &retained), INVALID_CONTEXT);
  is_current = context;
  return SUCCESS;
}

API int cuMemAlloc_v2(char** address, size_t bytes) {
  ENTER();
  REQUIRE(bytes > 0, INVALID_VALUE);
  if (charged(bytes) > free_bytes(*gpu)) return OUT_OF_MEMORY;
  *address = mode() == Mode::COUNT ? reserved(device_memory, bytes) : poisoned(device_memory, bytes);
  if (!*address) return OUT_OF_MEMORY;
  record("allocate " + std::to_string(bytes));
  update_charge();
  return SUCCESS;
}

API int cuMemFree_v2(char* address) {
  ENTER();
  return release(device_memory, address);
}

API int cuMemHostAlloc(char** address, size_t bytes, unsigned) {
  ENTER();
  record("pin " + std::to_string(bytes));
  return (*address = poisoned(pinned_memory, bytes)) ? SUCCESS : OUT_OF_MEMORY;
}

API int cuMemFreeHost(char* address) {
  ENTER();
  return release(pinned_memory, address);
}

API int cuMemsetD8Async(char* address, unsigned char value, size_t bytes, void* stream) {
  ENTER();
  REQUIRE(is_stream(stream) && is_device_memory(address, bytes), INVALID_VALUE);
  trace(R"({"call": "memset", "bytes": %zu})", bytes);
  enqueue(stream, [=] { return memset(address, value, bytes), SUCCESS; });
  return SUCCESS;
}

// A copy to or from pageable memory would not be asynchronous, so it is refused.
static int copy(char* to, const char* from, size_t bytes, void* stream, bool to_device) {
  REQUIRE(is_stream(stream) && is_device_memory(to_device ? to : from, bytes), INVALID_VALUE);
  REQUIRE(contains(pinned_memory, to_device ? from : to, bytes), INVALID_VALUE);
  trace(R"({"call": "%s", "bytes": %zu})", to_device ? "upload" : "download", bytes);
  // A GPU that only counts seems to hold zeros.
  if (mode() == Mode::COUNT && !to_device) memset(to, 0, bytes);
  enqueue(stream, [=] { return memcpy(to, from, bytes), SUCCESS; });
  return SUCCESS;
}

API int cuMemcpyHtoDAsync_v2(char* to, const char* from, size_t bytes, void* stream) {
  ENTER();
  return copy(to, from, bytes, stream, true);
}

API int cuMemcpyDtoHAsync_v2(char* to, const char* from, size_t bytes, void* stream) {
  ENTER();
  return copy(to, from, bytes, stream, false);
}

static int load_library(Module& module, const std::string& code) {
  module.file = memfd_create("kernels", MFD_CLOEXEC);
  REQUIRE(write(module.file, code.data(), code.size()) == ssize_t(code.size()), OUT_OF_MEMORY);
  module.library = dlopen(("/proc/self/fd/" + std::to_string(module.file)).c_str(), RTLD_NOW);
  return module.library ? SUCCESS : refuse(INVALID_IMAGE, "%s", dlerror());
}

static int load_ptx(Module& module, const std::string& code) {
  try {
    module.ptx = interpreter::parse(code);
  } catch (const std::exception& error) {
    return refuse(INVALID_IMAGE, "%s", error.what());
  }
  return SUCCESS;
}

API int cuModuleLoadData(Module** module, const char* bytes) {
  ENTER();
  Image image;
  memcpy(&image, bytes, sizeof image);
  REQUIRE(!memcmp(image.magic, IMAGE_MAGIC, sizeof IMAGE_MAGIC), INVALID_IMAGE);
  REQUIRE(image.major == gpu->major && image.minor <= gpu->minor, NO_BINARY_FOR_GPU);
  std::string code(bytes + sizeof image, image.code_bytes);
  auto loaded = std::make_unique<Module>();
  if (mode() == Mode::SOURCE) TRY(load_library(*loaded, code));
  if (mode() == Mode::PTX) TRY(load_ptx(*loaded, code));
  modules.insert(*module = loaded.release());
  return SUCCESS;
}

API int cuModuleUnload(Module* module) {
  ENTER();
  REQUIRE(modules.erase(module), INVALID_HANDLE);
  TRY(drain_all());
  for (auto& [_, function] : module->functions) functions.erase(&function);
  if (module->library) {
    dlclose(module->library);
    close(module->file);
  }
  delete module;
  return SUCCESS;
}

static const Kernel* find_kernel(const Module& module, const std::string& name) {
  // Nothing is compiled for counting, so every name is a kernel, whose arguments are not read.
  static const Kernel any_kernel{nullptr, 1024, 0, {}};
  if (mode() == Mode::COUNT) return &any_kernel;
  if (mode() == Mode::PTX) return module.ptx.entries.count(name) ? &module.ptx.entries.at(name).signature : nullptr;
  return static_cast<const Kernel*>(dlsym(module.library, ("emulated_" + name).c_str()));
}

API int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  ENTER();
  REQUIRE(modules.count(module), INVALID_HANDLE);
  const Kernel* kernel = find_kernel(*module, name);
  if (!kernel) return NOT_FOUND;
  *function = &module->functions.try_emplace(name, Function{name, kernel, &module->ptx}).first->second;
  functions.insert(*function);
  return SUCCESS;
}

API int cuFuncSetAttribute(Function* function, int attribute, int value) {
  constexpr int MAX_DYNAMIC_SHARED_SIZE_BYTES = 8;
  ENTER();
  REQUIRE(functions.count(function), INVALID_HANDLE);
  // This is the shared memory that a block may opt in to, by compute capability.
  int most = gpu->minor == 0 && gpu->major == 8 ? 163 << 10 : gpu->major == 9 ? 227 << 10 : 99 << 10;
  REQUIRE(attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES && value >= 0 && value <= most, INVALID_VALUE);
  function->max_shared = value;
  return SUCCESS;
}

API int cuLaunchKernel(Function* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                       unsigned shared_bytes, void* stream, char** arguments, void** extra) {
  TRY(check_context());
  REQUIRE(functions.count(function) && is_stream(stream), INVALID_HANDLE);
  const Kernel& kernel = *function->kernel;
  REQUIRE(gx && gy && gz && gx < 1u << 31 && gy <= 65535 && gz <= 65535, INVALID_VALUE);
  // Blocks of whole warps in one dimension are all that is emulated.
  REQUIRE(bx && bx % 32 == 0 && bx <= kernel.max_threads && by == 1 && bz == 1, INVALID_VALUE);
  REQUIRE(shared_bytes <= function->max_shared && !extra, INVALID_VALUE);
  trace(R"({"call": "kernel", "name": "%s", "grid": [%u, %u, %u], "threads": %u, "shared_bytes": %u})",
        function->name.c_str(), gx, gy, gz, bx, shared_bytes);

  Launch launch{function->name, &kernel, {gx, gy, gz}, {bx, by, bz}, shared_bytes, {}};
  for (unsigned i = 0; i < kernel.argument_count; i++) {
    launch.arguments.emplace_back(arguments[i], arguments[i] + kernel.argument_sizes[i]);
  }
  // A kernel's fault is not known until it has run.
  int fault = injected_fault(__func__);
  enqueue(stream, [=]() mutable {
    if (fault) return fault;
    return mode() == Mode::PTX ? interpreter::run(*function->ptx, launch) : run(launch);
  });
  return SUCCESS;
}
