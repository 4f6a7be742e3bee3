// A stand-in for NVRTC, which compiles CUDA sources as C++ with g++, against this folder's ptx.cuh.
// Mode::PTX passes them to the real NVRTC instead, and Mode::COUNT compiles nothing.
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <regex>
#include <sstream>

#include "emulator.h"

namespace fs = std::filesystem;

enum Status : int { OK = 0, INVALID_INPUT = 3, INVALID_PROGRAM = 4, INVALID_OPTION = 5, COMPILATION = 6 };

struct Program {
  Source source;
  std::string log, cubin;
};

static std::string contents(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

// Returns the folder where the library was built. The kernels' headers are beside it.
static fs::path home() {
  Dl_info info;
  dladdr(reinterpret_cast<void*>(home), &info);
  return fs::path(info.dli_fname).parent_path();
}

// Returns the source, with a `Kernel` appended for each of its __global__ functions.
static std::string with_entries(const std::string& source) {
  static const std::regex kernel(R"(__global__ void (?:__launch_bounds__\((\w+)(?:, \w+)?\) )?(\w+)\()");
  std::string text = source;
  for (std::sregex_iterator found(source.begin(), source.end(), kernel), end; found != end; ++found) {
    std::string name = found->str(2), max_threads = found->length(1) ? found->str(1) : "1024";
    text += "\nextern \"C\" constexpr Kernel emulated_" + name + " = Entry<" + name + ">::describe(" + max_threads + ");";
  }
  return text;
}

static bool run_compiler(const fs::path& folder) {
  // The options after -O2 keep each access as the source has it, for the instrumentation to see.
  const char* script =
      "cd \"$0\" && g++ -std=c++17 -fPIC -O2 -fno-strict-aliasing -fno-tree-vectorize -fno-tree-loop-distribute-patterns "
      "-fno-gnu-unique -fsanitize=thread --param tsan-instrument-func-entry-exit=0 -I.. -c -x c++ kernels.cu 2>log && "
      "g++ -shared -o kernels.so kernels.o ../libemulated-cuda.so 2>>log";
  const char* arguments[] = {"/bin/sh", "-c", script, folder.c_str(), nullptr};
  pid_t child;
  int status;
  return !posix_spawn(&child, arguments[0], nullptr, nullptr, const_cast<char**>(arguments), environ) &&
         waitpid(child, &status, 0) == child && status == 0;
}

// Returns the bytes of a shared library. It returns nothing if g++ fails, and `log` then says why.
static std::optional<std::string> compile_as_cpp(Source source, std::string& log) {
  source.headers.erase("ptx.cuh");
  std::string all = source.text;
  for (auto& [name, text] : source.headers) all += name + text;
  fs::path library = home() / ("kernels-" + std::to_string(std::hash<std::string>()(all)) + ".so");
  if (!fs::exists(library)) {
    fs::path folder = home() / ("compiling-" + std::to_string(getpid()));
    fs::create_directory(folder);
    for (auto& [name, text] : source.headers) std::ofstream(folder / name) << text;
    std::ofstream(folder / "kernels.cu") << with_entries(source.text);
    bool compiled = run_compiler(folder);
    log = contents(folder / "log");
    if (compiled) fs::rename(folder / "kernels.so", library);
    fs::remove_all(folder);
    if (!compiled) return std::nullopt;
  }
  return contents(library);
}

// No real NVRTC has this version, so a cache never mixes their cubins with ours.
API int nvrtcVersion(int* major, int* minor) {
  *major = 13;
  std::string flavour = home().filename().string() + std::to_string(int(mode()));
  *minor = 1000 + std::hash<std::string>()(flavour) % 1'000'000;
  return OK;
}

API int nvrtcCreateProgram(Program** program, const char* source, const char* name, int count, const char** headers,
                           const char** names) {
  if (!program || !source || count < 0 || (count && (!headers || !names))) return INVALID_INPUT;
  *program = new Program{{name ? name : "default_program", source, {}}, {}, {}};
  for (int i = 0; i < count; i++) (*program)->source.headers[names[i]] = headers[i];
  return OK;
}

API int nvrtcDestroyProgram(Program** program) {
  if (!program || !*program) return INVALID_PROGRAM;
  delete *program;
  *program = nullptr;
  return OK;
}

API int nvrtcCompileProgram(Program* program, int count, const char** options) {
  Image image{};
  memcpy(image.magic, IMAGE_MAGIC, sizeof IMAGE_MAGIC);
  for (int i = 0, architecture; i < count; i++) {
    if (sscanf(options[i], "--gpu-architecture=sm_%d", &architecture) == 1) {
      image.major = architecture / 10;
      image.minor = architecture % 10;
    } else if (strcmp(options[i], "--std=c++17")) {
      return refuse(INVALID_OPTION, "NVRTC: the option %s is not emulated", options[i]);
    }
  }
  record("compile");
  std::optional<std::string> code = "";
  if (mode() == Mode::SOURCE) code = compile_as_cpp(program->source, program->log);
  if (mode() == Mode::PTX) code = compile_to_ptx(program->source, {options, options + count}, program->log);
  if (!code) return COMPILATION;
  image.code_bytes = code->size();
  program->cubin = std::string(reinterpret_cast<char*>(&image), sizeof image) + *code;
  return OK;
}

API int nvrtcGetProgramLogSize(Program* program, size_t* size) { return *size = program->log.size() + 1, OK; }
API int nvrtcGetProgramLog(Program* program, char* log) { return strcpy(log, program->log.c_str()), OK; }
API int nvrtcGetCUBINSize(Program* program, size_t* size) { return *size = program->cubin.size(), OK; }
API int nvrtcGetCUBIN(Program* program, char* cubin) { return program->cubin.copy(cubin, program->cubin.size()), OK; }
