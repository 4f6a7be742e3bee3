// The state of a running block and of its warps.
#pragma once
#include <array>

#include "program.h"

namespace interpreter {

constexpr unsigned LANES = 32;
constexpr Mask ALL_LANES = ~0u;

// One register in every lane. The bits above an operand's type are undefined, and whoever reads it drops them.
using Values = std::array<uint64_t, LANES>;

// The address of dynamic shared memory in the shared state space. It is not zero, since nothing promises that.
constexpr uint64_t SHARED_START = 1024;

// Thrown to end a launch with a sticky error.
struct Fault {
  int code;
  unsigned lane;
  const char* what;
};

// A block's dynamic shared memory, which finds races as it is used.
class SharedMemory {
 public:
  explicit SharedMemory(size_t size) : bytes(size), uses(size) {}

  // Fills the memory with NaNs for a new block.
  void poison();
  void pass_block_barrier() { block_barrier_time = ++now; }
  // The warps run one after another between two barriers of the block, so one clock serves them all.
  void pass_warp_barrier() { ++now; }
  // Checks an access, and returns where its bytes are.
  char* access(uint64_t address, size_t size, unsigned thread, bool writes);
  // Says whether an asynchronous copy to these bytes is under way. While it is, every access to them is refused.
  void set_copying(uint64_t address, size_t size, bool is_copying);

 private:
  // The last read or write of a byte. `warp` is SEVERAL if more than one did the same since the block's last barrier,
  // and `thread` is SEVERAL if more than one did since the warp's.
  struct Access {
    uint32_t time = 0;
    uint16_t warp = 0, thread = 0;
  };
  struct Use {
    Access read, write;
    bool is_copying = false;
  };
  static constexpr uint16_t SEVERAL = 0xffff;

  std::vector<char> bytes;
  std::vector<Use> uses;
  uint32_t now = 0, block_barrier_time = 0;
};

struct Block {
  const Program& program;
  const Entry& entry;
  std::vector<char> parameters;
  SharedMemory shared;
};

// A cp.async that has not been waited for. It copies `source_size` bytes, and fills the rest of `size` with zeros.
struct AsyncCopy {
  uint64_t target;
  const char* source;
  size_t size, source_size;
  // The number of groups that its thread had committed when it started.
  uint64_t group;
};

struct AsyncCopies {
  std::vector<AsyncCopy> pending;
  uint64_t committed_groups = 0;
};

// Lanes that are at the same instruction.
struct Path {
  size_t next;
  Mask lanes;
};

struct Warp {
  Block& block;
  unsigned first_thread;
  Values* registers;
  // The local memory of all lanes, end to end.
  std::vector<char> local;
  std::array<AsyncCopies, LANES> copies;
  // The lanes that have not exited.
  std::vector<Path> paths;

  Values& operator[](Register index) { return registers[index]; }

  Mask lanes_where(Register predicate) const {
    Mask lanes = 0;
    for (unsigned lane = 0; lane < LANES; lane++) lanes |= Mask(registers[predicate][lane] & 1) << lane;
    return lanes;
  }
};

template <class Body>
void for_each_lane(Mask lanes, Body body) {
  for (; lanes; lanes &= lanes - 1) body(unsigned(__builtin_ctz(lanes)));
}

}  // namespace interpreter
