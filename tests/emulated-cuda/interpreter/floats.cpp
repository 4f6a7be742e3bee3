// The arithmetic and comparisons of floats, and conversions between all types.
//
// An instruction that a GPU only approximates, such as ex2.approx, is computed to the host's full precision.
#include <cfenv>
#include <cmath>

#include "statement.h"

namespace interpreter {
namespace {

// Takes a rounding modifier, such as .rz, or with the suffix "i" .rzi, and returns the host's mode for it.
std::optional<int> take_rounding(Statement& statement, const std::string& suffix = "") {
  if (statement.take("rn" + suffix)) return FE_TONEAREST;
  if (statement.take("rz" + suffix)) return FE_TOWARDZERO;
  if (statement.take("rm" + suffix)) return FE_DOWNWARD;
  if (statement.take("rp" + suffix)) return FE_UPWARD;
  return std::nullopt;
}

Action with_rounding(std::optional<int> rounding, Action action) {
  if (!action || rounding.value_or(FE_TONEAREST) == FE_TONEAREST) return action;
  return [=](Warp& warp, Mask lanes) {
    fesetround(*rounding);
    action(warp, lanes);
    fesetround(FE_TONEAREST);
  };
}

// What the modifiers .ftz and .sat do to the operands and the result of an instruction.
template <class Float>
struct Format {
  bool flushes, saturates;

  explicit Format(Statement& statement) : flushes(statement.take("ftz")), saturates(statement.take("sat")) {}

  Float flushed(Float value) const {
    return flushes && std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(Float(0), value) : value;
  }

  Float read(uint64_t bits) const { return flushed(sizeof(Float) == 4 ? Float(as_f32(bits)) : Float(as_f64(bits))); }

  uint64_t write(Float value) const {
    // Saturation clamps to [0, 1], and turns a NaN into zero.
    if (saturates) value = value > 0 ? std::min(value, Float(1)) : 0;
    return bits_of(flushed(value));
  }
};

template <class Float>
Action decode_comparison(Statement& statement, Format<Float> format) {
  struct Outcomes {
    bool less, equal, greater, unordered;
  };
  static const std::map<std::string, Outcomes> comparisons = {
      {"eq", {0, 1, 0, 0}},  {"ne", {1, 0, 1, 0}},  {"lt", {1, 0, 0, 0}},  {"le", {1, 1, 0, 0}},  {"gt", {0, 0, 1, 0}},
      {"equ", {0, 1, 0, 1}}, {"neu", {1, 0, 1, 1}}, {"ltu", {1, 0, 0, 1}}, {"leu", {1, 1, 0, 1}}, {"gtu", {0, 0, 1, 1}},
      {"ge", {0, 1, 1, 0}},  {"geu", {0, 1, 1, 1}}, {"num", {1, 1, 1, 0}}, {"nan", {0, 0, 0, 1}},
  };
  for (const auto& [name, outcomes] : comparisons) {
    if (!statement.take(name)) continue;
    return lanewise<2>(statement, [format, holds = outcomes](uint64_t a_bits, uint64_t b_bits) {
      Float a = format.read(a_bits);
      Float b = format.read(b_bits);
      return a < b ? holds.less : a == b ? holds.equal : a > b ? holds.greater : holds.unordered;
    });
  }
  unknown("this comparison");
}

template <size_t SOURCES, class Float, class Function>
Action arithmetic(const Statement& statement, Format<Float> format, Function function) {
  return lanewise<SOURCES>(statement, [=](auto... bits) { return format.write(function(format.read(bits)...)); });
}

template <class Float>
Action decode_arithmetic(Statement& statement) {
  const std::string& name = statement.name;
  Format<Float> format(statement);
  auto unary = [&](auto function) { return arithmetic<1>(statement, format, function); };
  auto binary = [&](auto function) { return arithmetic<2>(statement, format, function); };
  if (name == "setp") return decode_comparison(statement, format);
  if (name == "add") return binary([](Float a, Float b) { return a + b; });
  if (name == "sub") return binary([](Float a, Float b) { return a - b; });
  if (name == "mul") return binary([](Float a, Float b) { return a * b; });
  if (name == "fma") return arithmetic<3>(statement, format, [](auto... values) { return std::fma(values...); });
  if (name == "neg") return unary([](Float a) { return -a; });
  if (name == "abs") return unary([](Float a) { return std::fabs(a); });
  if (name == "copysign") return binary([](Float sign, Float size) { return std::copysign(size, sign); });
  // These two pass over a NaN, and hold that -0 is less than +0.
  if (name == "min") return binary([](Float a, Float b) { return a == b && std::signbit(a) ? a : std::fmin(b, a); });
  if (name == "max") return binary([](Float a, Float b) { return a == b && std::signbit(a) ? b : std::fmax(a, b); });

  statement.take("approx");
  if (name == "div") return binary([](Float a, Float b) { return a / b; });
  if (name == "rcp") return unary([](Float a) { return 1 / a; });
  if (name == "sqrt") return unary([](Float a) { return std::sqrt(a); });
  if (name == "rsqrt") return unary([](Float a) { return 1 / std::sqrt(a); });
  if (name == "ex2") return unary([](Float a) { return std::exp2(a); });
  if (name == "lg2") return unary([](Float a) { return std::log2(a); });
  return nullptr;
}

// Rounds to the nearer of the two neighbours in bf16, and on a tie to the one whose last bit is zero.
uint64_t to_bf16(float value) {
  if (std::isnan(value)) return 0x7fff;
  uint64_t towards_zero = bits_of(value) >> 16;
  uint64_t dropped = bits_of(value) & 0xffff;
  bool rounds_away = dropped > 0x8000 || (dropped == 0x8000 && towards_zero % 2 == 1);
  return towards_zero + rounds_away;
}

float from_f16(uint64_t bits) {
  int exponent = bits >> 10 & 31;
  int fraction = bits & 1023;
  float size = exponent == 31  ? (fraction ? NAN : INFINITY)
               : exponent == 0 ? std::ldexp(float(fraction), -24)
                               : std::ldexp(float(1024 + fraction), exponent - 25);
  return bits & 0x8000 ? -size : size;
}

// Returns the value of a register. A long double holds every value of every type exactly.
long double value_of(Type type, uint64_t bits) {
  if (type.is_signed()) return int64_t(type.extend(bits));
  if (type.is_integer()) return type.extend(bits);
  if (type.kind == Type::BFLOAT) return from_bf16(bits);
  if (type.bits == 64) return as_f64(bits);
  return type.bits == 32 ? as_f32(bits) : from_f16(bits);
}

// Clamps a whole number to the range of an integer type.
uint64_t to_integer(Type type, long double value) {
  if (std::isnan(value)) return type.bits == 64 ? uint64_t(1) << 63 : 0;
  long double end = std::ldexp(1.0L, type.bits - type.is_signed());
  value = std::fmin(std::fmax(value, type.is_signed() ? -end : 0), end - 1);
  return type.is_signed() ? uint64_t(int64_t(value)) : uint64_t(value);
}

template <class Float>
Action decode_conversion_to_float(Statement& statement, Type from) {
  Format<Float> format(statement);
  std::optional<int> to_whole = take_rounding(statement, "i");
  Action action = lanewise<1>(statement, [=](uint64_t a) {
    long double value = value_of(from, a);
    return format.write(Float(to_whole ? std::nearbyint(value) : value));
  });
  // With .ftz a subnormal operand counts as zero, which only rounding to a whole number or widening could show.
  if (format.flushes && (to_whole || sizeof(Float) == 8)) unknown("the modifier .ftz");
  return with_rounding(to_whole ? to_whole : take_rounding(statement), action);
}

Action decode_conversion(Statement& statement) {
  Type to = statement.take_type();
  Type from = statement.take_type();
  if (from.kind == Type::BFLOAT_PAIR) unknown("this conversion");
  if (to.is_integer() && from.is_integer()) {
    return lanewise<1>(statement, [=](uint64_t a) { return to.extend(from.extend(a)); });
  }
  if (to.is_integer()) {
    auto convert = [=](uint64_t a) { return to_integer(to, std::nearbyint(value_of(from, a))); };
    return with_rounding(take_rounding(statement, "i"), lanewise<1>(statement, convert));
  }
  if (to.is(Type::FLOAT, 32)) return decode_conversion_to_float<float>(statement, from);
  if (to.is(Type::FLOAT, 64)) return decode_conversion_to_float<double>(statement, from);
  if (to.kind == Type::FLOAT || !from.is(Type::FLOAT, 32)) unknown("this conversion");
  statement.require("rn");
  if (to.kind == Type::BFLOAT) return lanewise<1>(statement, [](uint64_t a) { return to_bf16(as_f32(a)); });
  // The first source goes to the upper half of the result.
  return lanewise<2>(statement, [](uint64_t a, uint64_t b) { return to_bf16(as_f32(a)) << 16 | to_bf16(as_f32(b)); });
}

}  // namespace

Action decode_float(Statement& statement) {
  if (statement.name == "cvt") return decode_conversion(statement);
  std::optional<Type> type = statement.last_type();
  if (!type || type->kind != Type::FLOAT || type->bits == 16) return nullptr;
  statement.take_type();
  std::optional<int> rounding = take_rounding(statement);
  Action action = type->bits == 32 ? decode_arithmetic<float>(statement) : decode_arithmetic<double>(statement);
  return with_rounding(rounding, action);
}

}  // namespace interpreter
