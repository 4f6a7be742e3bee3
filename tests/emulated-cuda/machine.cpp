// The emulated machine's GPUs, and the state that processes share through the files in EMULATED_CUDA_STATE.
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "emulator.h"

namespace fs = std::filesystem;

Mode mode() {
  static const Mode chosen = [] {
    const char* asked = getenv("EMULATED_CUDA_MODE");
    std::string name = asked ? asked : "source";
    if (name == "source") return Mode::SOURCE;
    if (name == "ptx") return Mode::PTX;
    if (name == "count") return Mode::COUNT;
    exit(refuse(1, "EMULATED_CUDA_MODE: found %s; expected source, ptx or count", asked));
  }();
  return chosen;
}

fs::path state(const std::string& name) {
  const char* folder = getenv("EMULATED_CUDA_STATE");
  if (!folder) exit(refuse(1, "EMULATED_CUDA_STATE is not set; use scripts/with-emulated-cuda"));
  return fs::path(folder) / name;
}

const std::vector<Gpu>& gpus() {
  static const std::vector<Gpu> all = [] {
    const char* listed = getenv("EMULATED_CUDA_DEVICES");
    std::istringstream entries(listed ? listed : "8.0:16384");
    std::vector<Gpu> found;
    for (std::string entry; getline(entries, entry, ',');) {
      int major, minor;
      unsigned long total, used = 0;
      if (sscanf(entry.c_str(), "%d.%d:%lu:%lu", &major, &minor, &total, &used) < 3) {
        exit(refuse(1, "EMULATED_CUDA_DEVICES: found %s; expected MAJOR.MINOR:MIB[:USED_MIB]", entry.c_str()));
      }
      char uuid[48];
      snprintf(uuid, sizeof uuid, "GPU-e%07zx-0000-0000-0000-000000000000", found.size());
      found.push_back({major, minor, total << 20, used << 20, uuid});
    }
    return found;
  }();
  return all;
}

// As on a real GPU, a process's memory is free once it has exited, however it exited.
static bool is_running(unsigned pid) {
  std::string stat;
  getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), stat);
  return !stat.empty() && stat[stat.rfind(')') + 2] != 'Z';
}

std::vector<Charge> charges(const Gpu& gpu) {
  std::vector<Charge> found;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(state(gpu.uuid), absent)) {
    Charge charge{};
    if (std::ifstream(entry.path()) >> charge.pid >> charge.bytes && charge.bytes && is_running(charge.pid)) {
      found.push_back(charge);
    }
  }
  return found;
}

uint64_t free_bytes(const Gpu& gpu) {
  uint64_t used = gpu.used;
  for (Charge charge : charges(gpu)) used += charge.bytes;
  return gpu.total - std::min(used, gpu.total);
}

void set_own_charge(const Gpu& gpu, uint64_t bytes) {
  std::string pid = std::to_string(getpid());
  fs::create_directories(state(gpu.uuid));
  std::ofstream(state(pid)) << pid << ' ' << bytes << '\n';
  fs::rename(state(pid), state(gpu.uuid) / pid);
}

void record(const std::string& event) {
  static std::ofstream events(state("events"), std::ios::app);
  events << std::to_string(getpid()) + ' ' + event + '\n' << std::flush;
}

void trace(const char* format, ...) {
  static FILE* const file = []() -> FILE* {
    const char* path = getenv("EMULATED_CUDA_TRACE");
    if (!path) return nullptr;
    FILE* opened = fopen(path, "ae");
    if (!opened) exit(refuse(1, "EMULATED_CUDA_TRACE: %s: %s", path, strerror(errno)));
    return opened;
  }();
  if (!file) return;
  va_list arguments;
  va_start(arguments, format);
  vfprintf(file, format, arguments);
  va_end(arguments);
  fputc('\n', file);
  fflush(file);
}

int injected_fault(const char* call) {
  static struct Fault {
    std::string call;
    long countdown = 0;
    int code = 0;
    // The first process to open a context takes the fault, so the next one is clean.
    Fault() {
      std::error_code absent;
      std::ifstream(state("fault")) >> call >> countdown >> code;
      fs::remove(state("fault"), absent);
    }
  } fault;
  return fault.call == call && --fault.countdown == 0 ? refuse(fault.code, "%s: an injected fault", call) : 0;
}

int refuse(int code, const char* format, ...) {
  char text[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  fprintf(stderr, "emulated CUDA: %s\n", text);
  return code;
}
