// Libraries that stand in front of the emulated driver, as a particular release or a particular system would behave.
// A macro selects one. Whatever it does not define comes from the emulator, which each one is linked with.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define EMULATED(name) ((int (*)())dlsym(dlopen("libemulated-cuda.so", RTLD_NOW), #name))

#ifdef DRIVER
enum { OUT_OF_MEMORY = 2 };

static void hang(void) {
  for (;;) pause();
}

int cuInit(unsigned flags) {
  if (getenv("HANG_AT_EXIT")) atexit(hang);
  return EMULATED(cuInit)(flags);
}

// MAX_PINNED_BYTES limits each allocation but the first, which is the buffer for uploads.
int cuMemHostAlloc(void **address, size_t bytes, unsigned flags) {
  static int calls;
  const char *limit = getenv("MAX_PINNED_BYTES");
  if (calls++ && limit && bytes > strtoull(limit, NULL, 10)) return OUT_OF_MEMORY;
  return EMULATED(cuMemHostAlloc)(address, bytes, flags);
}
#endif

// The macros NVRTC, CUBLAS and CUBLAS_LT each hold a version, such as 1208 for 12.8.
#ifdef NVRTC
enum { INVALID_OPTION = 5 };
static const int ARCHITECTURES[] = {80, 86, 89, 90, 100, 120, 121};

int nvrtcVersion(int *major, int *minor) {
  *major = NVRTC / 100;
  *minor = NVRTC % 100;
  return 0;
}

int nvrtcGetNumSupportedArchs(int *count) {
  *count = NVRTC < 1208 ? 4 : NVRTC == 1208 ? 6 : 7;
  return 0;
}

int nvrtcGetSupportedArchs(int *architectures) {
  int count;
  nvrtcGetNumSupportedArchs(&count);
  memcpy(architectures, ARCHITECTURES, count * sizeof(int));
  return 0;
}

static int made_ptx;

// What passes for PTX is the emulator's cubin for sm_120, so a test of PTX has such a GPU.
int nvrtcCompileProgram(void *program, int count, const char **options) {
  const char *target = strchr(options[0], '=') + 1;
  fprintf(stderr, "NVRTC %d compiles for %s\n", NVRTC, target);
  made_ptx = !strncmp(target, "compute_", 8);
  const char *emulated[] = {made_ptx ? "--gpu-architecture=sm_120" : options[0], options[1]};
  return count == 2 ? EMULATED(nvrtcCompileProgram)(program, count, emulated) : INVALID_OPTION;
}

int nvrtcGetPTXSize(void *program, size_t *size) { return EMULATED(nvrtcGetCUBINSize)(program, size); }
int nvrtcGetPTX(void *program, char *ptx) { return made_ptx ? EMULATED(nvrtcGetCUBIN)(program, ptx) : INVALID_OPTION; }

int nvrtcGetCUBIN(void *program, char *cubin) {
  return made_ptx ? INVALID_OPTION : EMULATED(nvrtcGetCUBIN)(program, cubin);
}
#endif

#ifdef CUBLAS_LT
int cublasLtGetVersion(void) { return CUBLAS_LT; }
#endif

#ifdef CUBLAS
int cublasLtGetVersion(void);

int cublasGetProperty(int property, int *value) {
  *value = property == 0 ? CUBLAS / 100 : CUBLAS % 100;
  return 0;
}

int cublasCreate_v2(void **handle) {
  fprintf(stderr, "cuBLAS %d runs on cuBLASLt %d\n", CUBLAS, cublasLtGetVersion());
  return EMULATED(cublasCreate_v2)(handle);
}

// The first product loads KERNEL_MIB of kernels onto the GPU.
int cublasGemmEx(void *handle, int a_operation, int b_operation, int m, int n, int k, void *alpha, void *a, int a_type,
                 int lda, void *b, int b_type, int ldb, void *beta, void *c, int c_type, int ldc, int compute_type,
                 int algorithm) {
  static void *kernels;
  if (!kernels && getenv("KERNEL_MIB")) EMULATED(cuMemAlloc_v2)(&kernels, (size_t)atoi(getenv("KERNEL_MIB")) << 20);
  return EMULATED(cublasGemmEx)(handle, a_operation, b_operation, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta,
                                c, c_type, ldc, compute_type, algorithm);
}
#endif

// The macro NCCL holds the major version of CUDA.
#ifdef NCCL
#define QUOTED(text) #text
#define BANNER(cuda) "NCCL version 2.27.3+cuda" QUOTED(cuda) ".0"

int ncclGetUniqueId(void *id) {
  fprintf(stderr, "%s makes the id\n", BANNER(NCCL));
  return EMULATED(ncclGetUniqueId)(id);
}
#endif

// When this is preloaded, /proc/PID/status has only the sizes that gVisor gives.
#ifdef GVISOR
int open64(const char *path, int flags, ...) {
  int file = openat(AT_FDCWD, path, flags, 0666);
  if (file < 0 || strncmp(path, "/proc/", 6) || strcmp(strrchr(path, '/'), "/status")) return file;
  int filtered = memfd_create("status", MFD_CLOEXEC);
  FILE *lines = fdopen(file, "r");
  for (char line[4096]; fgets(line, sizeof line, lines);) {
    if (!strncmp(line, "VmSize:", 7) || !strncmp(line, "VmRSS:", 6) || !strncmp(line, "VmData:", 7)) {
      dprintf(filtered, "%s", line);
    }
  }
  fclose(lines);
  lseek(filtered, 0, SEEK_SET);
  return filtered;
}
#endif
