// Compiles with NVIDIA's own NVRTC, for Mode::PTX.
#include <dlfcn.h>

#include <cstring>
#include <fstream>

#include "emulator.h"

namespace fs = std::filesystem;

// Opens the library that EMULATED_CUDA_NVRTC names, for good.
static void* open_library() {
  const char* path = getenv("EMULATED_CUDA_NVRTC");
  if (!path) exit(refuse(1, "EMULATED_CUDA_MODE=ptx needs EMULATED_CUDA_NVRTC, the path of NVIDIA's libnvrtc.so.13"));
  // NVRTC would not look for this companion in its own folder.
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(fs::path(path).parent_path(), absent)) {
    if (entry.path().filename().string().rfind("libnvrtc-builtins.so", 0) == 0) dlopen(entry.path().c_str(), RTLD_NOW);
  }
  void* library = dlopen(path, RTLD_NOW);
  if (!library) exit(refuse(1, "EMULATED_CUDA_NVRTC: %s", dlerror()));
  return library;
}

template <class... Arguments>
static int call(const std::string& name, Arguments... arguments) {
  static void* const library = open_library();
  auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name.c_str()));
  if (!function) exit(refuse(1, "EMULATED_CUDA_NVRTC: %s", dlerror()));
  return function(arguments...);
}

// Returns one of a program's outputs: "PTX", "CUBIN" or "ProgramLog". The two that are text end in a zero byte.
static std::string output(void* program, const std::string& kind) {
  size_t size = 0;
  call("nvrtcGet" + kind + "Size", program, &size);
  std::string bytes(size, 0);
  if (size) call("nvrtcGet" + kind, program, bytes.data());
  return bytes;
}

std::optional<std::string> compile_to_ptx(const Source& source, std::vector<std::string> options, std::string& log) {
  // NVRTC would ask the driver for its cache, through calls that are private to NVIDIA.
  options.push_back("--no-cache");
  const char* keep_in = getenv("EMULATED_CUDA_COMPILED");
  if (keep_in) {
    // The log then has each kernel's registers and spills.
    options.push_back("--ptxas-options=--verbose");
  } else {
    // Machine code takes the longest to make, and a virtual architecture has none.
    for (std::string& option : options) {
      if (size_t at = option.find("=sm_"); at != option.npos) option.replace(at, strlen("=sm_"), "=compute_");
    }
  }
  std::vector<const char*> header_names, header_texts, option_texts;
  for (const auto& [name, text] : source.headers) {
    header_names.push_back(name.c_str());
    header_texts.push_back(text.c_str());
  }
  for (const std::string& option : options) option_texts.push_back(option.c_str());

  void* program;
  if (call("nvrtcCreateProgram", &program, source.text.c_str(), source.name.c_str(), int(header_names.size()),
           header_texts.data(), header_names.data())) {
    log = "the real NVRTC did not create the program";
    return std::nullopt;
  }
  std::optional<std::string> ptx;
  bool is_compiled = call("nvrtcCompileProgram", program, int(option_texts.size()), option_texts.data()) == 0;
  log = output(program, "ProgramLog").c_str();
  if (is_compiled) ptx = output(program, "PTX").c_str();
  if (is_compiled && keep_in) {
    std::string stem = fs::path(keep_in) / fs::path(source.name).stem();
    std::ofstream(stem + ".ptx") << *ptx;
    std::ofstream(stem + ".cubin", std::ios::binary) << output(program, "CUBIN");
    std::ofstream(stem + ".log") << log;
  }
  call("nvrtcDestroyProgram", &program);
  return ptx;
}
