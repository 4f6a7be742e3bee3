// What the driver knows of the PTX interpreter, which runs the code that the real NVRTC makes of the kernels.
//
// It follows the PTX ISA manual, and shares no instruction with ../ptx.cuh or ../threads.cpp.
#pragma once
#include <deque>
#include <map>

#include "../emulator.h"

namespace interpreter {

struct Warp;

// A set of a warp's lanes, with a bit for each.
using Mask = uint32_t;
// An index into a warp's registers. Constants and special registers have one too, so all operands are read alike.
using Register = unsigned;
// What an instruction does to those lanes of a warp that execute it.
using Action = std::function<void(Warp&, Mask)>;

// The registers that every kernel has. The SINK takes the results that nobody wants.
enum : Register {
  THREAD_X,
  LANE,
  BLOCK_X,
  BLOCK_Y,
  BLOCK_Z,
  BLOCK_SIZE_X,
  GRID_SIZE_X,
  GRID_SIZE_Y,
  GRID_SIZE_Z,
  SINK,
  SPECIAL_REGISTERS,
};

// How an instruction bears on the order in which lanes run.
enum class Flow { NEXT, BRANCH, EXIT, WHOLE_WARP, BARRIER };

struct Instruction {
  Flow flow = Flow::NEXT;
  Action action;
  // The index of the instruction that a branch goes to.
  size_t target = 0;
  // If it is guarded, only the lanes whose `guard` has the value `guard_value` execute it.
  bool is_guarded = false, guard_value = true;
  Register guard = SINK;
  // The opcode with its modifiers, and the line of the PTX, for messages.
  std::string opcode;
  unsigned line = 0;
};

// One __global__ function.
struct Entry {
  // The limits of a launch, and the sizes of its arguments. Nothing calls `invoke`.
  Kernel signature{nullptr, 1024, 0, {}};
  std::vector<size_t> argument_offsets;
  size_t parameter_bytes = 0, local_bytes = 0;
  Register registers = SPECIAL_REGISTERS;
  // The register that holds each constant.
  std::map<uint64_t, Register> constants;
  std::vector<Instruction> code;
};

struct Program {
  std::map<std::string, Entry> entries;
  // The module's variables in global and constant memory. Kernels may only read them.
  std::deque<std::vector<char>> variables;
};

// Throws std::runtime_error at the first directive, instruction, modifier or operand that it does not know.
Program parse(const std::string& text);
int run(const Program& program, const Launch& launch);

}  // namespace interpreter
