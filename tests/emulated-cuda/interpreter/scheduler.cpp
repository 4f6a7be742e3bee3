// Runs a launch, a block at a time. The warps of a block take turns, each running up to the next barrier.
//
// Lanes that part at a branch become separate paths. The path that is earliest in the code runs first, and paths that
// reach the same instruction join again.
#include <algorithm>
#include <cstring>

#include "warp.h"

namespace interpreter {
namespace {

// Adds lanes to the warp's paths, which stay in the order of the code.
void add_path(Warp& warp, size_t next, Mask lanes) {
  if (!lanes) return;
  auto place = std::find_if(warp.paths.begin(), warp.paths.end(), [=](Path path) { return path.next >= next; });
  if (place != warp.paths.end() && place->next == next) {
    place->lanes |= lanes;
  } else {
    warp.paths.insert(place, {next, lanes});
  }
}

bool can_run(const Instruction& instruction, Mask lanes) {
  return instruction.flow != Flow::BARRIER && (instruction.flow != Flow::WHOLE_WARP || lanes == ALL_LANES);
}

Mask guarded_lanes(Warp& warp, const Instruction& instruction, Mask lanes) {
  if (!instruction.is_guarded) return lanes;
  Mask is_true = warp.lanes_where(instruction.guard);
  return lanes & (instruction.guard_value ? is_true : ~is_true);
}

class Scheduler {
 public:
  Scheduler(const Program& program, const Launch& launched)
      : launch(launched),
        entry(program.entries.at(launch.name)),
        block{program, entry, std::vector<char>(entry.parameter_bytes), SharedMemory(launch.shared_bytes)} {
    for (size_t i = 0; i < launch.arguments.size(); i++) {
      memcpy(&block.parameters[entry.argument_offsets[i]], launch.arguments[i].data(), launch.arguments[i].size());
    }
    // The registers take megabytes, so one launch leaves them to the next.
    static std::vector<Values> registers;
    unsigned warp_count = launch.block.x / LANES;
    registers.resize(std::max(registers.size(), size_t(warp_count) * entry.registers));
    for (unsigned index = 0; index < warp_count; index++) {
      std::vector<char> local(LANES * entry.local_bytes);
      warps.push_back({block, index * LANES, &registers[index * entry.registers], local, {}, {}});
      set_fixed_registers(warps.back());
    }
  }

  int run() {
    Dim3 at{};
    try {
      for (at.z = 0; at.z < launch.grid.z; at.z++) {
        for (at.y = 0; at.y < launch.grid.y; at.y++) {
          for (at.x = 0; at.x < launch.grid.x; at.x++) run_block(at);
        }
      }
    } catch (const Fault& fault) {
      return refuse(fault.code, "%s, block (%u, %u), thread %u, %s on line %u of the PTX: %s", launch.name.c_str(),
                    at.x, at.y, running_warp->first_thread + fault.lane, running_instruction->opcode.c_str(),
                    running_instruction->line, fault.what);
    }
    return SUCCESS;
  }

 private:
  void set_fixed_registers(Warp& warp) {
    for (auto [value, index] : entry.constants) warp[index].fill(value);
    for (unsigned lane = 0; lane < LANES; lane++) {
      warp[THREAD_X][lane] = warp.first_thread + lane;
      warp[LANE][lane] = lane;
    }
    warp[BLOCK_SIZE_X].fill(launch.block.x);
    warp[GRID_SIZE_X].fill(launch.grid.x);
    warp[GRID_SIZE_Y].fill(launch.grid.y);
    warp[GRID_SIZE_Z].fill(launch.grid.z);
  }

  void run_block(Dim3 at) {
    block.shared.poison();
    for (Warp& warp : warps) {
      warp[BLOCK_X].fill(at.x);
      warp[BLOCK_Y].fill(at.y);
      warp[BLOCK_Z].fill(at.z);
      std::fill(warp.local.begin(), warp.local.end(), char(0xff));
      warp.paths = {{0, ALL_LANES}};
    }
    do {
      block.shared.pass_block_barrier();
      for (Warp& warp : warps) {
        run_to_barrier(warp);
        if (warp.paths.empty() != warps[0].paths.empty()) {
          throw Fault{LAUNCH_FAILED, 0, "only some warps reach a barrier"};
        }
      }
    } while (!warps[0].paths.empty());
  }

  // Runs a warp until all of its lanes have exited, or have come to one barrier, which they then step over.
  void run_to_barrier(Warp& warp) {
    running_warp = &warp;
    std::vector<Path>& paths = warp.paths;
    while (!paths.empty()) {
      auto is_free = [&](Path path) { return can_run(entry.code[path.next], path.lanes); };
      auto found = std::find_if(paths.begin(), paths.end(), is_free);
      if (found == paths.end()) {
        running_instruction = &entry.code[paths[0].next];
        if (paths[0].lanes != ALL_LANES) throw disagreement(paths[0].lanes);
        paths[0].next++;
        return;
      }
      Path path = *found;
      auto later = paths.erase(found);
      run_path(warp, path, later == paths.end() ? entry.code.size() : later->next);
    }
  }

  // Runs a path until some of its lanes jump or exit, it has to wait, or it comes to the path at `meeting`.
  void run_path(Warp& warp, Path path, size_t meeting) {
    for (; path.next != meeting && can_run(entry.code[path.next], path.lanes); path.next++) {
      const Instruction& instruction = entry.code[path.next];
      running_instruction = &instruction;
      Mask lanes = guarded_lanes(warp, instruction, path.lanes);
      if (!lanes) continue;
      if (instruction.flow == Flow::BRANCH || instruction.flow == Flow::EXIT) {
        if (instruction.flow == Flow::BRANCH) add_path(warp, instruction.target, lanes);
        if (instruction.flow == Flow::EXIT) check_exit(warp, lanes);
        add_path(warp, path.next + 1, path.lanes & ~lanes);
        return;
      }
      if (!can_run(instruction, lanes)) throw disagreement(lanes);
      instruction.action(warp, lanes);
    }
    add_path(warp, path.next, path.lanes);
  }

  static void check_exit(const Warp& warp, Mask lanes) {
    for_each_lane(lanes, [&](unsigned lane) {
      bool is_copying = !warp.copies[lane].pending.empty();
      if (is_copying) throw Fault{LAUNCH_FAILED, lane, "a thread ends before its asynchronous copies"};
    });
  }

  static Fault disagreement(Mask present) {
    unsigned absent = __builtin_ctz(~present);
    return {LAUNCH_FAILED, absent, "the lanes of a warp disagree at a barrier or a collective instruction"};
  }

  const Launch& launch;
  const Entry& entry;
  Block block;
  std::vector<Warp> warps;
  // These say where a fault happened.
  const Warp* running_warp = nullptr;
  const Instruction* running_instruction = nullptr;
};

}  // namespace

int run(const Program& program, const Launch& launch) { return Scheduler(program, launch).run(); }

}  // namespace interpreter
