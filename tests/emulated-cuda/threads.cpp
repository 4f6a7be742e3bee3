// Runs a launch, a block at a time, with a fiber for each thread.
//
// Kernels are compiled with ThreadSanitizer's instrumentation but without its runtime, so every load
// and store comes here. Each must be aligned and inside an allocation, and two threads may not touch
// the same shared byte between barriers unless both only read it. A warp's barrier counts for its own lanes.
// Nobody may touch the target of an asynchronous copy until the copy is waited for, which counts as the write.
#undef _FORTIFY_SOURCE  // It forbids a longjmp to another stack.
#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cstring>
#include <deque>
#include <set>

#include "emulator.h"

constexpr unsigned MAX_THREADS = 1024, STACK = 64 << 10, MAX_SHARED = 228 << 10;

enum State { AT_BARRIER, IN_COLLECTIVE, DONE };

// An asynchronous copy that has not been waited for. If `from` is null, it writes zeros.
struct Copy {
  size_t shared_offset;
  const void* from;
  unsigned bytes;
  // The number of groups that its thread had committed when it started.
  uint64_t group;
};

struct Fiber {
  jmp_buf context;
  bool started;
  State state;
  Lane* lane;
  std::deque<Copy> copies;
  uint64_t committed_groups;
};

// Who last touched a shared byte, and when. Time passes at each barrier of a block or a warp. `warp` is SEVERAL if more
// than one did since the block's last barrier, and `thread` is SEVERAL if more than one did since the warp's.
struct Use {
  uint64_t time;
  unsigned warp, thread;
};
constexpr unsigned SEVERAL = ~0u;

alignas(16) static char stacks[MAX_THREADS][STACK], shared[MAX_SHARED];
static Use last_write[MAX_SHARED], last_read[MAX_SHARED];
static bool is_copy_target[MAX_SHARED];
static Fiber fibers[MAX_THREADS];
static jmp_buf scheduler;
static const Launch* running;
static void** arguments;
static Place place;
// `now` is the time of the running warp's last barrier, of either kind.
static uint64_t now, block_barrier_time;
static int fault;
// The pages of the running kernel's own library that it has read.
static std::set<uintptr_t> constant_pages;

[[noreturn]] static void fail(int code, const char* what);

__attribute__((noinline)) static void yield(State state) {
  Fiber& fiber = fibers[place.thread.x];
  fiber.state = state;
  if (!_setjmp(fiber.context)) _longjmp(scheduler, 1);
}

static void fiber_main() {
  for (;;) {
    running->kernel->invoke(arguments);
    if (!fibers[place.thread.x].copies.empty()) fail(LAUNCH_FAILED, "a thread ends before its asynchronous copies");
    yield(DONE);
  }
}

static void start(unsigned thread) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, STACK};
  makecontext(&context, fiber_main, 0);
  fibers[thread].started = true;
  setcontext(&context);
}

__attribute__((noinline)) static void resume(unsigned thread) {
  place.thread.x = thread;
  if (_setjmp(scheduler)) return;
  if (!fibers[thread].started) start(thread);
  _longjmp(fibers[thread].context, 1);
}

static int complain(int code, const char* what) {
  return refuse(code, "%s, block (%u, %u), thread %u: %s", running->name.c_str(), place.block.x, place.block.y,
                place.thread.x, what);
}

// Ends the launch with a sticky error, after which no fiber will run again.
[[noreturn]] static void fail(int code, const char* what) {
  fault = complain(code, what);
  _longjmp(scheduler, 1);
}

static bool is_shared(const void* address, size_t bytes) {
  size_t offset = static_cast<const char*>(address) - shared;
  return offset < MAX_SHARED && offset + bytes <= running->shared_bytes;
}

static void access_shared(size_t offset, size_t bytes, bool writes) {
  unsigned thread = place.thread.x, warp = thread / 32;
  auto by_another_warp = [=](Use use) { return use.time >= block_barrier_time && use.warp != warp; };
  auto by_another_lane = [=](Use use) { return use.time == now && use.thread != thread; };
  auto by_another = [=](Use use) { return by_another_warp(use) || by_another_lane(use); };
  for (size_t at = offset; at < offset + bytes; at++) {
    if (is_copy_target[at]) fail(LAUNCH_FAILED, "an access to the target of an asynchronous copy; a wait is missing");
    if (by_another(last_write[at]) || (writes && by_another(last_read[at]))) {
      fail(LAUNCH_FAILED, "a race in shared memory; a barrier is missing");
    }
    Use& use = writes ? last_write[at] : last_read[at];
    use = {now, by_another_warp(use) ? SEVERAL : warp, by_another_lane(use) ? SEVERAL : thread};
  }
}

// Tells whether `address` is in the running kernel's library, as its tables of constants are. A read of a table is
// instrumented if it goes through a pointer.
static bool is_constant(const void* address) {
  uintptr_t page = reinterpret_cast<uintptr_t>(address) / 4096;
  if (constant_pages.count(page)) return true;
  Dl_info of_address, of_kernel;
  dladdr(reinterpret_cast<void*>(running->kernel->invoke), &of_kernel);
  if (!dladdr(address, &of_address) || of_address.dli_fbase != of_kernel.dli_fbase) return false;
  constant_pages.insert(page);
  return true;
}

static inline void access(const void* address, size_t bytes, size_t alignment, bool writes) {
  const char* start = static_cast<const char*>(address);
  if (size_t(start - stacks[place.thread.x]) < STACK) return;
  if (is_shared(start, bytes)) {
    access_shared(start - shared, bytes, writes);
  } else if (!is_device_memory(start, bytes) && (writes || !is_constant(start))) {
    fail(ILLEGAL_ADDRESS, writes ? "a write out of bounds" : "a read out of bounds");
  }
  if (reinterpret_cast<uintptr_t>(start) & (alignment - 1)) fail(MISALIGNED_ADDRESS, "a misaligned access");
}

#define ACCESSES(bytes)                                                         \
  API void __tsan_read##bytes(void* address) { access(address, bytes, bytes, false); } \
  API void __tsan_write##bytes(void* address) { access(address, bytes, bytes, true); }
ACCESSES(1) ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16)
API void __tsan_read_range(void* address, size_t bytes) { access(address, bytes, 1, false); }
API void __tsan_write_range(void* address, size_t bytes) { access(address, bytes, 1, true); }
API void __tsan_init() {}

void emulator_access(const void* address, size_t bytes, bool writes) { access(address, bytes, bytes, writes); }
Place emulator_place() { return place; }
char* emulator_shared_memory() { return shared; }
void emulator_barrier() { yield(AT_BARRIER); }

void emulator_start_copy(void* to, const void* from, unsigned bytes, bool is_present) {
  if (!is_shared(to, bytes)) fail(ILLEGAL_ADDRESS, "an asynchronous copy to outside shared memory");
  if (is_present && !is_device_memory(from, bytes)) fail(ILLEGAL_ADDRESS, "an asynchronous copy from out of bounds");
  if (reinterpret_cast<uintptr_t>(from) % bytes) fail(MISALIGNED_ADDRESS, "a misaligned access");
  // A real GPU may also write the target at once.
  access(to, bytes, bytes, true);
  size_t offset = static_cast<char*>(to) - shared;
  memset(is_copy_target + offset, true, bytes);
  Fiber& fiber = fibers[place.thread.x];
  fiber.copies.push_back({offset, is_present ? from : nullptr, bytes, fiber.committed_groups});
}

void emulator_commit_copies() { fibers[place.thread.x].committed_groups++; }

void emulator_wait_for_copies(unsigned pending_groups) {
  Fiber& fiber = fibers[place.thread.x];
  while (!fiber.copies.empty() && fiber.copies.front().group + pending_groups < fiber.committed_groups) {
    Copy copy = fiber.copies.front();
    fiber.copies.pop_front();
    memset(is_copy_target + copy.shared_offset, false, copy.bytes);
    access_shared(copy.shared_offset, copy.bytes, true);
    if (copy.from) {
      memcpy(shared + copy.shared_offset, copy.from, copy.bytes);
    } else {
      memset(shared + copy.shared_offset, 0, copy.bytes);
    }
  }
}

void emulator_collective(Lane* lane) {
  if (lane->address && !is_shared(lane->address, 16)) fail(ILLEGAL_ADDRESS, "ldmatrix outside shared memory");
  fibers[place.thread.x].lane = lane;
  yield(IN_COLLECTIVE);
}

static float bf16(unsigned word, int half) { return __builtin_bit_cast(float, half ? word & 0xffff0000 : word << 16); }

// The fragment layouts are those of the PTX manual's mma.m16n8k16 and ldmatrix.
static void execute(Fiber* warp) {
  Collective kind = warp[0].lane->kind;
  if (kind == WARP_BARRIER) {
    now++;
  } else if (kind == VOTE_ANY) {
    unsigned any = 0;
    for (int l = 0; l < 32; l++) any |= warp[l].lane->words[0];
    for (int l = 0; l < 32; l++) warp[l].lane->words[0] = any;
  } else if (kind == SHUFFLE) {
    unsigned words[32];
    for (int l = 0; l < 32; l++) words[l] = warp[l].lane->words[0];
    for (int l = 0; l < 32; l++) warp[l].lane->words[0] = words[warp[l].lane->source & 31];
  } else if (kind == MULTIPLY_ADD) {
    float a[16][16], b[16][8], c[16][8] = {};
    for (int l = 0; l < 32; l++) {
      const unsigned* words = warp[l].lane->words;
      int group = l / 4, pair = l % 4 * 2;
      for (int i = 0; i < 8; i++) a[group + (i / 2 % 2) * 8][pair + i % 2 + i / 4 * 8] = bf16(words[i / 2], i % 2);
      for (int i = 0; i < 4; i++) b[pair + i % 2 + i / 2 * 8][group] = bf16(words[4 + i / 2], i % 2);
    }
    for (int m = 0; m < 16; m++)
      for (int k = 0; k < 16; k++)
        for (int n = 0; n < 8; n++) c[m][n] += a[m][k] * b[k][n];
    for (int l = 0; l < 32; l++)
      for (int i = 0; i < 4; i++) warp[l].lane->values[i] += c[l / 4 + i / 2 * 8][l % 4 * 2 + i % 2];
  } else {
    for (int matrix = 0; matrix < 4; matrix++) {
      auto element = [&](int row, int col) -> unsigned {
        if (kind == LOAD_MATRICES_TRANSPOSED) std::swap(row, col);
        return static_cast<const uint16_t*>(warp[8 * matrix + row].lane->address)[col];
      };
      for (int l = 0; l < 32; l++) {
        warp[l].lane->words[matrix] = element(l / 4, l % 4 * 2) | element(l / 4, l % 4 * 2 + 1) << 16;
      }
    }
  }
}

// Runs a warp until every lane is at a barrier or done.
static int run_warp(unsigned first) {
  for (Fiber* warp = fibers + first;; execute(warp)) {
    for (unsigned l = 0; l < 32; l++) {
      resume(first + l);
      if (fault) return fault;
      bool same_state = warp[l].state == warp[0].state;
      if (!same_state || (warp[0].state == IN_COLLECTIVE && warp[l].lane->kind != warp[0].lane->kind)) {
        return complain(LAUNCH_FAILED, "the lanes of a warp disagree at a barrier or a collective instruction");
      }
    }
    if (warp[0].state != IN_COLLECTIVE) return SUCCESS;
  }
}

static int run_block() {
  memset(shared, 0xff, running->shared_bytes);
  do {
    block_barrier_time = ++now;
    for (unsigned first = 0; first < place.block_size.x; first += 32) {
      if (int failed = run_warp(first)) return failed;
      if (fibers[first].state != fibers[0].state) return complain(LAUNCH_FAILED, "only some warps reach a barrier");
    }
  } while (fibers[0].state != DONE);
  return SUCCESS;
}

int run(Launch& launch) {
  std::vector<void*> pointers;
  for (auto& argument : launch.arguments) pointers.push_back(argument.data());
  running = &launch;
  constant_pages.clear();
  arguments = pointers.data();
  place = {{}, {}, launch.block, launch.grid};
  for (Dim3& at = place.block; at.z < launch.grid.z; at.z++)
    for (at.y = 0; at.y < launch.grid.y; at.y++)
      for (at.x = 0; at.x < launch.grid.x; at.x++)
        if (int failed = run_block()) return failed;
  return SUCCESS;
}
