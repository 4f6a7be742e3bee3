// The arithmetic, logic and comparisons of integers and predicates.
//
// All of it is done in 64 bits. An operand is extended first only where its upper bits could reach the result.
#include "statement.h"

namespace interpreter {
namespace {

bool is_less(Type type, uint64_t a, uint64_t b) {
  return type.is_signed() ? int64_t(type.extend(a)) < int64_t(type.extend(b)) : type.extend(a) < type.extend(b);
}

uint64_t low_bits(uint64_t count) { return count >= 64 ? ~uint64_t(0) : (uint64_t(1) << count) - 1; }

Action decode_product(Statement& statement, Type type) {
  bool is_high = statement.take("hi");
  if (!is_high && !statement.take("wide")) statement.require("lo");
  auto product = [=](uint64_t a, uint64_t b) -> uint64_t {
    a = type.extend(a);
    b = type.extend(b);
    if (!is_high) return a * b;
    if (type.is_signed()) return __int128(int64_t(a)) * int64_t(b) >> type.bits;
    return static_cast<unsigned __int128>(a) * b >> type.bits;
  };
  if (statement.name == "mul") return lanewise<2>(statement, product);
  return lanewise<3>(statement, [=](uint64_t a, uint64_t b, uint64_t c) { return product(a, b) + c; });
}

Action decode_division(Statement& statement, Type type) {
  bool wants_remainder = statement.name == "rem";
  return lanewise<2>(statement, [=](uint64_t a, uint64_t b) -> uint64_t {
    a = type.extend(a);
    b = type.extend(b);
    // A GPU does not trap on this. Its result is unspecified.
    if (b == 0) return ~uint64_t(0);
    uint64_t quotient = type.is_signed() ? uint64_t(__int128(int64_t(a)) / int64_t(b)) : a / b;
    return wants_remainder ? a - quotient * b : quotient;
  });
}

Action decode_comparison(Statement& statement, Type type) {
  struct Outcomes {
    bool less, equal, greater;
  };
  static const std::map<std::string, Outcomes> comparisons = {
      {"eq", {0, 1, 0}}, {"ne", {1, 0, 1}}, {"lt", {1, 0, 0}}, {"le", {1, 1, 0}}, {"gt", {0, 0, 1}}, {"ge", {0, 1, 1}},
  };
  for (const auto& [name, outcomes] : comparisons) {
    if (!statement.take(name)) continue;
    return lanewise<2>(statement, [type, holds = outcomes](uint64_t a, uint64_t b) {
      return is_less(type, a, b) ? holds.less : is_less(type, b, a) ? holds.greater : holds.equal;
    });
  }
  unknown("this comparison");
}

Action decode_arithmetic(Statement& statement, Type type) {
  const std::string& name = statement.name;
  if (name == "mul" || name == "mad") return decode_product(statement, type);
  if (name == "div" || name == "rem") return decode_division(statement, type);
  if (name == "setp") return decode_comparison(statement, type);
  if (name == "add") return lanewise<2>(statement, [](uint64_t a, uint64_t b) { return a + b; });
  if (name == "sub") return lanewise<2>(statement, [](uint64_t a, uint64_t b) { return a - b; });
  if (name == "neg") return lanewise<1>(statement, [](uint64_t a) { return -a; });
  if (name == "abs") return lanewise<1>(statement, [=](uint64_t a) { return is_less(type, a, 0) ? -a : a; });
  if (name == "min") return lanewise<2>(statement, [=](uint64_t a, uint64_t b) { return is_less(type, a, b) ? a : b; });
  if (name == "max") return lanewise<2>(statement, [=](uint64_t a, uint64_t b) { return is_less(type, a, b) ? b : a; });
  return nullptr;
}

Action decode_shift(Statement& statement, Type type) {
  if (statement.name == "shl") {
    return lanewise<2>(statement, [=](uint64_t a, uint32_t count) { return count < type.bits ? a << count : 0; });
  }
  if (statement.name == "shr") {
    return lanewise<2>(statement, [=](uint64_t a, uint32_t count) -> uint64_t {
      if (type.is_signed()) return int64_t(type.extend(a)) >> std::min(count, 63u);
      return count < type.bits ? type.extend(a) >> count : 0;
    });
  }
  // The funnel shift moves the 64 bits of two registers, and keeps the half that they move towards.
  bool is_left = statement.take("l");
  if (!is_left) statement.require("r");
  bool clamps = statement.take("clamp");
  if (!clamps) statement.require("wrap");
  return lanewise<3>(statement, [=](uint32_t low, uint64_t high, uint32_t count) {
    count = clamps ? std::min(count, 32u) : count % 32;
    uint64_t both = high << 32 | low;
    return is_left ? both << count >> 32 : both >> count;
  });
}

uint64_t extract_field(Type type, uint64_t a, uint8_t start, uint8_t length) {
  if (length == 0) return 0;
  unsigned inside = start < type.bits ? std::min<unsigned>(length, type.bits - start) : 0;
  uint64_t field = inside ? a >> start & low_bits(inside) : 0;
  bool is_negative = type.is_signed() && a >> std::min<unsigned>(start + length - 1, type.bits - 1) & 1;
  return is_negative ? field | ~low_bits(inside) : field;
}

uint64_t insert_field(uint64_t field, uint64_t into, uint8_t start, uint8_t length) {
  if (start >= 64) return into;
  uint64_t place = low_bits(length) << start;
  return (into & ~place) | (field << start & place);
}

// Each four bits of `selectors` pick one of the eight bytes. Their highest bit asks for that byte's sign instead.
uint64_t permute_bytes(uint32_t low, uint64_t high, uint64_t selectors) {
  uint64_t result = 0;
  for (unsigned i = 0; i < 4; i++) {
    unsigned selector = selectors >> 4 * i & 15;
    uint64_t byte = (high << 32 | low) >> 8 * (selector & 7) & 0xff;
    if (selector & 8) byte = byte & 0x80 ? 0xff : 0;
    result |= byte << 8 * i;
  }
  return result;
}

Action decode_bits(Statement& statement, Type type) {
  const std::string& name = statement.name;
  if (name == "shl" || name == "shr" || name == "shf") return decode_shift(statement, type);
  if (name == "and") return lanewise<2>(statement, [](uint64_t a, uint64_t b) { return a & b; });
  if (name == "or") return lanewise<2>(statement, [](uint64_t a, uint64_t b) { return a | b; });
  if (name == "xor") return lanewise<2>(statement, [](uint64_t a, uint64_t b) { return a ^ b; });
  if (name == "not") return lanewise<1>(statement, [](uint64_t a) { return ~a; });
  if (name == "bfi") return lanewise<4>(statement, insert_field);
  if (name == "prmt") return lanewise<3>(statement, permute_bytes);
  if (name == "bfe") {
    return lanewise<3>(statement, [=](uint64_t a, uint8_t b, uint8_t c) { return extract_field(type, a, b, c); });
  }
  if (name == "popc") return lanewise<1>(statement, [=](uint64_t a) { return __builtin_popcountll(type.extend(a)); });
  if (name == "clz") {
    return lanewise<1>(statement, [=](uint64_t a) {
      return type.extend(a) ? __builtin_clzll(a << (64 - type.bits)) : type.bits;
    });
  }
  return nullptr;
}

}  // namespace

Action decode_integer(Statement& statement) {
  std::optional<Type> last = statement.last_type();
  if (!last || !(last->is_integer() || last->kind == Type::PREDICATE)) return nullptr;
  Type type = statement.take_type();
  Action action = decode_arithmetic(statement, type);
  return action ? action : decode_bits(statement, type);
}

}  // namespace interpreter
