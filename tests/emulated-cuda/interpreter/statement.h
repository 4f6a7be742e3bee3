// An instruction as it is written, and the means to turn it into an Action.
#pragma once
#include <optional>
#include <stdexcept>

#include "warp.h"

namespace interpreter {

struct Type {
  enum Kind { BITS, UNSIGNED, SIGNED, FLOAT, BFLOAT, BFLOAT_PAIR, PREDICATE } kind;
  unsigned bits;

  bool is(Kind other_kind, unsigned other_bits) const { return kind == other_kind && bits == other_bits; }
  bool is_signed() const { return kind == SIGNED; }
  bool is_integer() const { return kind == BITS || kind == UNSIGNED || kind == SIGNED; }

  // Takes a value of this type from a register, and extends it to 64 bits with its sign or with zeros.
  uint64_t extend(uint64_t value) const {
    unsigned spare = 64 - bits;
    return is_signed() ? uint64_t(int64_t(value << spare) >> spare) : value << spare >> spare;
  }
};

// Returns the type that has a name such as "u32".
std::optional<Type> type_named(const std::string& name);

struct Operand {
  // These forms are written a, {a, b}, a|b and [a+offset].
  enum Form { SCALAR, VECTOR, PAIR, ADDRESS } form = SCALAR;
  std::vector<Register> registers;
  int64_t offset = 0;
};

// A decoder takes from a statement the modifiers that it honours. The parser refuses one that has any left.
struct Statement {
  std::string name;
  std::vector<std::string> modifiers;
  std::vector<Operand> operands;

  // Removes a modifier, and tells whether it was there.
  bool take(const std::string& modifier);
  // Removes a modifier that must be there.
  void require(const std::string& modifier);
  // Removes the first modifier that is a type.
  Type take_type();
  // Returns the last modifier as a type, if it is one.
  std::optional<Type> last_type() const;

  void expect_operands(size_t count) const;
  Register scalar(size_t index) const;
  // Returns the registers of a vector of `count`. A scalar is a vector of one.
  std::vector<Register> vector(size_t index, size_t count) const;
  Operand address(size_t index) const;
};

[[noreturn]] inline void unknown(const std::string& what) { throw std::runtime_error(what + " is not known"); }

// Each of these returns no Action if the instruction is not one of its own.
Action decode_integer(Statement& statement);
Action decode_float(Statement& statement);
Action decode_move(Statement& statement);
Action decode_memory(Statement& statement);
// Decodes the instructions that the whole warp executes together.
Action decode_collective(Statement& statement);

template <class Function, size_t... SOURCE>
Action lanewise(const Statement& statement, Function function, std::index_sequence<SOURCE...>) {
  statement.expect_operands(1 + sizeof...(SOURCE));
  Register result = statement.scalar(0);
  std::array<Register, sizeof...(SOURCE)> sources{statement.scalar(1 + SOURCE)...};
  return [=](Warp& warp, Mask lanes) {
    for_each_lane(lanes, [&](unsigned lane) { warp[result][lane] = function(warp[sources[SOURCE]][lane]...); });
  };
}

// Makes the Action of "d, a, b, ...", in which each lane sets d to function(a, b, ...) of its own registers' bits.
template <size_t SOURCES, class Function>
Action lanewise(const Statement& statement, Function function) {
  return lanewise(statement, function, std::make_index_sequence<SOURCES>());
}

inline float as_f32(uint64_t bits) { return __builtin_bit_cast(float, uint32_t(bits)); }
inline double as_f64(uint64_t bits) { return __builtin_bit_cast(double, bits); }
inline float from_bf16(uint64_t bits) { return as_f32(bits << 16); }
// A GPU's f32 arithmetic gives only this one NaN.
inline uint64_t bits_of(float value) { return value != value ? 0x7fffffff : __builtin_bit_cast(uint32_t, value); }
inline uint64_t bits_of(double value) { return __builtin_bit_cast(uint64_t, value); }

}  // namespace interpreter
