// The instructions that the lanes of a warp execute together. Only whole warps are emulated.
//
// The manual places a fragment's elements by a lane's group, which is lane / 4, and its place in it, which is lane % 4.
#include <cstring>

#include "statement.h"

namespace interpreter {
namespace {

void expect_all_members(const Values& member_masks) {
  for (unsigned lane = 0; lane < LANES; lane++) {
    if (Mask(member_masks[lane]) != ALL_LANES) throw Fault{LAUNCH_FAILED, lane, "a member mask that leaves lanes out"};
  }
}

Action decode_warp_barrier(Statement& statement) {
  statement.require("warp");
  statement.require("sync");
  statement.expect_operands(1);
  return [members = statement.scalar(0)](Warp& warp, Mask) {
    expect_all_members(warp[members]);
    warp.block.shared.pass_warp_barrier();
  };
}

// Decodes "vote.sync.MODE.pred d, a, members", which tells whether a holds in any lane, or in all.
Action decode_vote(Statement& statement) {
  bool needs_all = statement.take("all");
  if (!needs_all) statement.require("any");
  statement.require("sync");
  statement.require("pred");
  statement.expect_operands(3);
  return [=, d = statement.scalar(0), a = statement.scalar(1), members = statement.scalar(2)](Warp& warp, Mask) {
    expect_all_members(warp[members]);
    Mask votes = warp.lanes_where(a);
    warp[d].fill(needs_all ? votes == ALL_LANES : votes != 0);
  };
}

// Decodes "shfl.sync.MODE.b32 d|p, a, b, c, members". The operand c holds a clamp, and a mask that makes segments.
Action decode_shuffle(Statement& statement) {
  enum Mode { UP, DOWN, BUTTERFLY, INDEX };
  Mode mode = statement.take("up") ? UP : statement.take("down") ? DOWN : statement.take("bfly") ? BUTTERFLY : INDEX;
  if (mode == INDEX) statement.require("idx");
  statement.require("sync");
  statement.require("b32");
  statement.expect_operands(5);
  const Operand& results = statement.operands[0];
  Register d = results.form == Operand::PAIR ? results.registers[0] : statement.scalar(0);
  Register p = results.form == Operand::PAIR ? results.registers[1] : SINK;
  Register a = statement.scalar(1);
  Register b = statement.scalar(2);
  Register c = statement.scalar(3);
  Register members = statement.scalar(4);
  return [=](Warp& warp, Mask) {
    expect_all_members(warp[members]);
    Values offered = warp[a];
    for (int lane = 0; lane < int(LANES); lane++) {
      int choice = warp[b][lane] & 31;
      int clamp = warp[c][lane] & 31;
      int segment_mask = warp[c][lane] >> 8 & 31;
      int segment_start = lane & segment_mask;
      int bound = segment_start | (clamp & ~segment_mask);
      int source = mode == UP          ? lane - choice
                   : mode == DOWN      ? lane + choice
                   : mode == BUTTERFLY ? lane ^ choice
                                       : segment_start | (choice & ~segment_mask);
      bool is_in_range = mode == UP ? source >= bound : source <= bound;
      warp[d][lane] = offered[is_in_range ? source : lane];
      warp[p][lane] = is_in_range;
    }
  };
}

// Decodes ldmatrix. Each eight lanes give the rows of one 8 × 8 matrix, and each group of lanes receives one row.
Action decode_matrix_load(Statement& statement) {
  for (const char* modifier : {"sync", "aligned", "m8n8", "shared", "b16"}) statement.require(modifier);
  bool transposes = statement.take("trans");
  size_t count = statement.take("x4") ? 4 : statement.take("x2") ? 2 : 1;
  if (count == 1) statement.require("x1");
  statement.expect_operands(2);
  std::vector<Register> results = statement.vector(0, count);
  Operand address = statement.address(1);
  return [=](Warp& warp, Mask) {
    uint16_t matrices[4][8][8];
    for (unsigned lane = 0; lane < 8 * count; lane++) {
      uint32_t row = warp[address.registers[0]][lane] + address.offset;
      memcpy(matrices[lane / 8][lane % 8], warp.block.shared.access(row, 16, warp.first_thread + lane, false), 16);
    }
    for (size_t index = 0; index < count; index++) {
      auto element = [&](unsigned row, unsigned col) -> uint64_t {
        return transposes ? matrices[index][col][row] : matrices[index][row][col];
      };
      for (unsigned lane = 0; lane < LANES; lane++) {
        unsigned col = lane % 4 * 2;
        warp[results[index]][lane] = element(lane / 4, col) | element(lane / 4, col + 1) << 16;
      }
    }
  };
}

// Returns element `i` of a lane's fragment of bf16, which has two in each register, the earlier in the lower half.
float fragment_element(Warp& warp, const std::vector<Register>& fragment, unsigned lane, unsigned i) {
  return from_bf16(warp[fragment[i / 2]][lane] >> i % 2 * 16);
}

// Decodes "mma d, a, b, c", which is D[16 × 8] = A[16 × 16] · B[16 × 8] + C.
Action decode_matrix_product(Statement& statement) {
  // The order of these modifiers matters: it says which layout and which type each matrix has.
  std::vector<std::string> known{"sync", "aligned", "m16n8k16", "row", "col", "f32", "bf16", "bf16", "f32"};
  if (statement.modifiers != known) unknown("this form");
  statement.modifiers.clear();
  statement.expect_operands(4);
  std::vector<Register> d = statement.vector(0, 4);
  std::vector<Register> a = statement.vector(1, 4);
  std::vector<Register> b = statement.vector(2, 2);
  std::vector<Register> c = statement.vector(3, 4);
  return [=](Warp& warp, Mask) {
    float left[16][16], right[16][8], sums[16][8];
    for (unsigned lane = 0; lane < LANES; lane++) {
      unsigned group = lane / 4;
      unsigned first = lane % 4 * 2;
      for (unsigned i = 0; i < 8; i++) {
        bool is_upper_row = i < 2 || (4 <= i && i < 6);
        left[is_upper_row ? group : group + 8][first + (i & 1) + (i < 4 ? 0 : 8)] = fragment_element(warp, a, lane, i);
      }
      for (unsigned i = 0; i < 4; i++) {
        right[first + (i & 1) + (i < 2 ? 0 : 8)][group] = fragment_element(warp, b, lane, i);
        sums[i < 2 ? group : group + 8][first + (i & 1)] = as_f32(warp[c[i]][lane]);
      }
    }
    for (unsigned row = 0; row < 16; row++) {
      for (unsigned inner = 0; inner < 16; inner++) {
        for (unsigned col = 0; col < 8; col++) sums[row][col] += left[row][inner] * right[inner][col];
      }
    }
    for (unsigned lane = 0; lane < LANES; lane++) {
      unsigned group = lane / 4;
      unsigned first = lane % 4 * 2;
      for (unsigned i = 0; i < 4; i++) warp[d[i]][lane] = bits_of(sums[i < 2 ? group : group + 8][first + (i & 1)]);
    }
  };
}

}  // namespace

Action decode_collective(Statement& statement) {
  if (statement.name == "bar") return decode_warp_barrier(statement);
  if (statement.name == "vote") return decode_vote(statement);
  if (statement.name == "shfl") return decode_shuffle(statement);
  if (statement.name == "ldmatrix") return decode_matrix_load(statement);
  if (statement.name == "mma") return decode_matrix_product(statement);
  return nullptr;
}

}  // namespace interpreter
