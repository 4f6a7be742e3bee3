// Checks each access to shared memory for its bounds, for races, and for asynchronous copies that are under way.
#include <algorithm>

#include "warp.h"

namespace interpreter {

void SharedMemory::poison() { std::fill(bytes.begin(), bytes.end(), char(0xff)); }

char* SharedMemory::access(uint64_t address, size_t size, unsigned thread, bool writes) {
  unsigned lane = thread % LANES;
  unsigned warp = thread / LANES;
  uint64_t offset = address - SHARED_START;
  if (offset > bytes.size() || size > bytes.size() - offset) {
    throw Fault{ILLEGAL_ADDRESS, lane, "an access outside shared memory"};
  }
  if (address % size) throw Fault{MISALIGNED_ADDRESS, lane, "a misaligned access"};

  auto by_another_warp = [&](Access last) { return last.time >= block_barrier_time && last.warp != warp; };
  auto by_another_lane = [&](Access last) { return last.time == now && last.thread != thread; };
  auto by_another = [&](Access last) { return by_another_warp(last) || by_another_lane(last); };
  for (size_t at = offset; at < offset + size; at++) {
    Use& use = uses[at];
    if (use.is_copying) {
      throw Fault{LAUNCH_FAILED, lane, "an access to the target of an asynchronous copy; a wait is missing"};
    }
    if (by_another(use.write) || (writes && by_another(use.read))) {
      throw Fault{LAUNCH_FAILED, lane, "a race in shared memory; a barrier is missing"};
    }
    Access& last = writes ? use.write : use.read;
    last = {now, by_another_warp(last) ? SEVERAL : uint16_t(warp), by_another_lane(last) ? SEVERAL : uint16_t(thread)};
  }
  return &bytes[offset];
}

void SharedMemory::set_copying(uint64_t address, size_t size, bool is_copying) {
  for (size_t i = 0; i < size; i++) uses[address - SHARED_START + i].is_copying = is_copying;
}

}  // namespace interpreter
