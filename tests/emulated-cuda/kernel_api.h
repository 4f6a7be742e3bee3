// What compiled kernels and the emulator know of each other.
#pragma once

struct Dim3 {
  unsigned x, y, z;
};

struct Place {
  Dim3 thread, block, block_size, grid_size;
};

// Exported as emulated_NAME for each __global__ function.
struct Kernel {
  void (*invoke)(void** arguments);
  unsigned max_threads, argument_count, argument_sizes[16];
};

enum Collective { WARP_BARRIER, VOTE_ANY, SHUFFLE, LOAD_MATRICES, LOAD_MATRICES_TRANSPOSED, MULTIPLY_ADD };

// One lane's side of an instruction that a whole warp executes together.
struct Lane {
  Collective kind;
  // The lane that a shuffle reads.
  int source;
  const void* address;
  unsigned words[6];
  float values[4];
};

#pragma GCC visibility push(default)
extern "C" {
Place emulator_place();
char* emulator_shared_memory();
void emulator_barrier();
void emulator_collective(Lane* lane);
// An asynchronous copy moves its bytes only when its group is waited for, which is as late as a real GPU may.
void emulator_start_copy(void* to, const void* from, unsigned bytes, bool is_present);
void emulator_commit_copies();
void emulator_wait_for_copies(unsigned pending_groups);
// Checks one access as the instrumentation does.
void emulator_access(const void* address, unsigned long bytes, bool writes);
}
#pragma GCC visibility pop
