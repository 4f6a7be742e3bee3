// The instructions that move bits between a thread's registers, whatever their type.
#include "statement.h"

namespace interpreter {
namespace {

// Decodes "mov d, {a, b, ...}", in which a becomes the lowest part of d.
Action decode_packing(const Statement& statement, Type type) {
  Register whole = statement.scalar(0);
  std::vector<Register> parts = statement.operands[1].registers;
  Type part{Type::BITS, type.bits / unsigned(parts.size())};
  return [=](Warp& warp, Mask lanes) {
    for_each_lane(lanes, [&](unsigned lane) {
      uint64_t bits = 0;
      for (size_t i = 0; i < parts.size(); i++) bits |= part.extend(warp[parts[i]][lane]) << i * part.bits;
      warp[whole][lane] = bits;
    });
  };
}

// Decodes "mov {a, b, ...}, d".
Action decode_unpacking(const Statement& statement, Type type) {
  std::vector<Register> parts = statement.operands[0].registers;
  Register whole = statement.scalar(1);
  unsigned part_bits = type.bits / parts.size();
  return [=](Warp& warp, Mask lanes) {
    for_each_lane(lanes, [&](unsigned lane) {
      uint64_t bits = warp[whole][lane];
      for (size_t i = 0; i < parts.size(); i++) warp[parts[i]][lane] = bits >> i * part_bits;
    });
  };
}

}  // namespace

Action decode_move(Statement& statement) {
  if (statement.name == "selp") {
    statement.take_type();
    return lanewise<3>(statement, [](uint64_t a, uint64_t b, uint64_t predicate) { return predicate & 1 ? a : b; });
  }
  if (statement.name != "mov") return nullptr;
  Type type = statement.take_type();
  statement.expect_operands(2);
  if (statement.operands[0].form == Operand::VECTOR) return decode_unpacking(statement, type);
  if (statement.operands[1].form == Operand::VECTOR) return decode_packing(statement, type);
  return lanewise<1>(statement, [](uint64_t a) { return a; });
}

}  // namespace interpreter
