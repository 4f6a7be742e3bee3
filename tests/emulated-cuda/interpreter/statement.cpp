// Reads the modifiers and the operands of a statement.
#include "statement.h"

#include <algorithm>

namespace interpreter {

std::optional<Type> type_named(const std::string& name) {
  static const std::map<std::string, Type> types = [] {
    std::map<std::string, Type> all{
        {"pred", {Type::PREDICATE, 1}}, {"bf16", {Type::BFLOAT, 16}}, {"bf16x2", {Type::BFLOAT_PAIR, 32}}};
    for (unsigned bits : {8, 16, 32, 64}) {
      all["b" + std::to_string(bits)] = {Type::BITS, bits};
      all["u" + std::to_string(bits)] = {Type::UNSIGNED, bits};
      all["s" + std::to_string(bits)] = {Type::SIGNED, bits};
      if (bits > 8) all["f" + std::to_string(bits)] = {Type::FLOAT, bits};
    }
    return all;
  }();
  auto found = types.find(name);
  if (found == types.end()) return std::nullopt;
  return found->second;
}

bool Statement::take(const std::string& modifier) {
  auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
  if (found == modifiers.end()) return false;
  modifiers.erase(found);
  return true;
}

void Statement::require(const std::string& modifier) {
  if (!take(modifier)) unknown("a form without ." + modifier);
}

Type Statement::take_type() {
  for (std::string modifier : modifiers) {
    if (std::optional<Type> type = type_named(modifier)) {
      take(modifier);
      return *type;
    }
  }
  unknown("its type");
}

std::optional<Type> Statement::last_type() const {
  return modifiers.empty() ? std::nullopt : type_named(modifiers.back());
}

void Statement::expect_operands(size_t count) const {
  if (operands.size() != count) unknown("a form with " + std::to_string(operands.size()) + " operands");
}

std::vector<Register> Statement::vector(size_t index, size_t count) const {
  bool is_plain = index < operands.size() && operands[index].form <= Operand::VECTOR;
  if (!is_plain || operands[index].registers.size() != count) unknown("the form of operand " + std::to_string(index));
  return operands[index].registers;
}

Register Statement::scalar(size_t index) const { return vector(index, 1)[0]; }

Operand Statement::address(size_t index) const {
  bool is_address = index < operands.size() && operands[index].form == Operand::ADDRESS;
  if (!is_address) unknown("the form of operand " + std::to_string(index));
  return operands[index];
}

}  // namespace interpreter
