// Turns the text of a PTX module into a Program.
#include <cstring>
#include <sstream>

#include "statement.h"

namespace interpreter {
namespace {

// Splits PTX into words and single marks, and skips its comments. A word may hold dots, as an opcode does.
class Tokens {
 public:
  explicit Tokens(const std::string& source) : text(source) { next(); }

  // The line of the token that was taken last.
  unsigned line = 1;

  // Returns the next token without taking it. At the end it is empty.
  const std::string& peek() const { return upcoming; }

  std::string next() {
    if (is_over) throw std::runtime_error("the text ends too early");
    std::string taken = upcoming;
    line = upcoming_line;
    skip_blanks();
    size_t start = at;
    while (at < text.size() && (isalnum(text[at]) || strchr("_$%.", text[at]) || starts_with("::"))) {
      at += text[at] == ':' ? 2 : 1;
    }
    is_over = at == text.size() && at == start;
    if (at == start && !is_over) at++;
    upcoming = text.substr(start, at - start);
    return taken;
  }

  bool take(const std::string& token) {
    if (upcoming != token) return false;
    next();
    return true;
  }

  void expect(const std::string& token) {
    if (!take(token)) throw std::runtime_error("found " + upcoming + "; expected " + token);
  }

  bool at_number() const { return upcoming == "-" || isdigit(upcoming[0]); }

  // Takes an integer, or the bits of a float, which are written after 0f or 0d.
  uint64_t number() {
    bool is_negative = take("-");
    std::string word = next();
    bool is_float = word.size() > 2 && word[0] == '0' && strchr("fFdD", word[1]);
    char* end;
    uint64_t value = is_float ? strtoull(&word[2], &end, 16) : strtoull(word.c_str(), &end, 0);
    if (!isdigit(word[0]) || (*end && strcmp(end, "U")) || (is_float && is_negative)) unknown("the number " + word);
    return is_negative ? -value : value;
  }

 private:
  bool starts_with(const char* mark) const { return text.compare(at, strlen(mark), mark) == 0; }

  void skip_blanks() {
    for (bool in_comment = false; at < text.size(); at++) {
      in_comment = text[at] != '\n' && (in_comment || starts_with("//"));
      if (!in_comment && !isspace(text[at])) return;
      if (text[at] == '\n') upcoming_line++;
    }
  }

  const std::string& text;
  size_t at = 0;
  std::string upcoming;
  unsigned upcoming_line = 1;
  bool is_over = false;
};

// What follows a state space in a declaration, such as ".align 8 .b8 name[16]".
struct Variable {
  std::string name;
  size_t alignment, element_size, size;
};

class Parser {
 public:
  explicit Parser(const std::string& text) : tokens(text) {}

  Program parse_module() {
    try {
      while (!tokens.peek().empty()) parse_directive();
    } catch (const std::runtime_error& error) {
      throw std::runtime_error("line " + std::to_string(tokens.line) + " of the PTX: " + error.what());
    }
    return std::move(program);
  }

 private:
  void parse_directive() {
    std::string directive = tokens.next();
    if (directive == ".version" || directive == ".target") {
      tokens.next();
    } else if (directive == ".address_size") {
      tokens.expect("64");
    } else if (directive == ".extern") {
      tokens.expect(".shared");
      addresses[parse_variable().name] = SHARED_START;
      tokens.expect(";");
    } else if (directive == ".global" || directive == ".const") {
      parse_module_variable();
    } else if (directive == ".entry") {
      parse_entry();
    } else if (directive != ".visible") {
      unknown("the directive " + directive);
    }
  }

  Variable parse_variable() {
    size_t alignment = tokens.take(".align") ? tokens.number() : 0;
    std::string type_name = tokens.next();
    std::optional<Type> type = type_named(type_name.substr(1));
    if (!type) unknown("the type " + type_name);
    // These say what a pointer among the parameters points to, which changes nothing here.
    if (tokens.take(".ptr")) {
      tokens.take(".global");
      if (tokens.take(".align")) tokens.number();
    }
    size_t element_size = type->bits / 8;
    Variable variable{tokens.next(), alignment ? alignment : element_size, element_size, element_size};
    if (tokens.take("[")) {
      variable.size *= tokens.at_number() ? tokens.number() : 0;
      tokens.expect("]");
    }
    return variable;
  }

  void parse_module_variable() {
    Variable variable = parse_variable();
    std::vector<char>& bytes = program.variables.emplace_back(variable.size);
    addresses[variable.name] = reinterpret_cast<uint64_t>(bytes.data());
    if (tokens.take("=")) {
      bool is_list = tokens.take("{");
      size_t offset = 0;
      do {
        uint64_t value = tokens.number();
        memcpy(&bytes.at(offset), &value, variable.element_size);
        offset += variable.element_size;
      } while (tokens.take(","));
      if (is_list) tokens.expect("}");
    }
    tokens.expect(";");
  }

  // Gives a variable the next aligned address of a state space that has `used` bytes so far.
  size_t place(const Variable& variable, size_t& used) {
    size_t address = (used + variable.alignment - 1) / variable.alignment * variable.alignment;
    used = address + variable.size;
    return addresses[variable.name] = address;
  }

  void parse_entry() {
    entry = &program.entries[tokens.next()];
    Kernel& signature = entry->signature;
    tokens.expect("(");
    while (tokens.take(".param")) {
      Variable parameter = parse_variable();
      if (signature.argument_count == std::size(signature.argument_sizes)) unknown("a kernel with more parameters");
      signature.argument_sizes[signature.argument_count++] = parameter.size;
      entry->argument_offsets.push_back(place(parameter, entry->parameter_bytes));
      tokens.take(",");
    }
    tokens.expect(")");
    if (tokens.take(".maxntid")) {
      signature.max_threads = tokens.number();
      while (tokens.take(",")) signature.max_threads *= tokens.number();
    }
    if (tokens.take(".minnctapersm")) tokens.number();

    scopes = {{
        {"%tid.x", THREAD_X},
        {"%laneid", LANE},
        {"%ctaid.x", BLOCK_X},
        {"%ctaid.y", BLOCK_Y},
        {"%ctaid.z", BLOCK_Z},
        {"%ntid.x", BLOCK_SIZE_X},
        {"%nctaid.x", GRID_SIZE_X},
        {"%nctaid.y", GRID_SIZE_Y},
        {"%nctaid.z", GRID_SIZE_Z},
        {"_", SINK},
    }};
    labels.clear();
    branches.clear();
    tokens.expect("{");
    parse_scope();
    // A thread that runs past the last instruction exits.
    entry->code.emplace_back().flow = Flow::EXIT;
    for (const auto& [index, label] : branches) {
      if (!labels.count(label)) unknown("the label " + label);
      entry->code[index].target = labels[label];
    }
  }

  // Parses up to the brace that closes the scope.
  void parse_scope() {
    scopes.emplace_back();
    while (!tokens.take("}")) {
      if (tokens.take("{")) {
        parse_scope();
      } else if (tokens.take(".reg")) {
        parse_registers();
      } else if (tokens.take(".local")) {
        place(parse_variable(), entry->local_bytes);
        tokens.expect(";");
      } else if (tokens.take(".pragma")) {
        while (tokens.next() != ";") continue;
      } else {
        parse_label_or_instruction();
      }
    }
    scopes.pop_back();
  }

  void parse_registers() {
    std::string type_name = tokens.next();
    if (!type_named(type_name.substr(1))) unknown("the type " + type_name);
    do {
      std::string name = tokens.next();
      if (tokens.take("<")) {
        uint64_t count = tokens.number();
        for (uint64_t i = 0; i < count; i++) scopes.back()[name + std::to_string(i)] = entry->registers++;
        tokens.expect(">");
      } else {
        scopes.back()[name] = entry->registers++;
      }
    } while (tokens.take(","));
    tokens.expect(";");
  }

  Register constant(uint64_t value) {
    auto [found, is_new] = entry->constants.try_emplace(value, entry->registers);
    if (is_new) entry->registers++;
    return found->second;
  }

  // Parses a register, a number, or the name of a variable, which stands for its address.
  Register parse_value() {
    if (tokens.at_number()) return constant(tokens.number());
    std::string name = tokens.next();
    for (auto scope = scopes.rbegin(); scope != scopes.rend(); ++scope) {
      if (scope->count(name)) return scope->at(name);
    }
    if (!addresses.count(name)) unknown("the operand " + name);
    return constant(addresses[name]);
  }

  Operand parse_operand() {
    Operand operand;
    if (tokens.take("{")) {
      operand.form = Operand::VECTOR;
      do operand.registers.push_back(parse_value());
      while (tokens.take(","));
      tokens.expect("}");
    } else if (tokens.take("[")) {
      operand.form = Operand::ADDRESS;
      operand.registers.push_back(parse_value());
      if (tokens.take("+")) operand.offset = tokens.number();
      tokens.expect("]");
    } else {
      operand.registers.push_back(parse_value());
      if (tokens.take("|")) {
        operand.form = Operand::PAIR;
        operand.registers.push_back(parse_value());
      }
    }
    return operand;
  }

  void parse_label_or_instruction() {
    Instruction instruction;
    if (tokens.take("@")) {
      instruction.is_guarded = true;
      instruction.guard_value = !tokens.take("!");
      instruction.guard = parse_value();
    }
    std::string word = tokens.next();
    if (tokens.take(":")) {
      if (!labels.emplace(word, entry->code.size()).second) unknown("a second label " + word);
      return;
    }
    instruction.opcode = word;
    instruction.line = tokens.line;
    try {
      decode(instruction);
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(word + ": " + error.what());
    }
    tokens.expect(";");
    entry->code.push_back(std::move(instruction));
  }

  // Parses the operands of an instruction whose opcode has been read, and sets what it does.
  void decode(Instruction& instruction) {
    const std::string& opcode = instruction.opcode;
    if (opcode == "bra" || opcode == "bra.uni") {
      instruction.flow = Flow::BRANCH;
      branches[entry->code.size()] = tokens.next();
      return;
    }
    if (opcode == "ret" || opcode == "exit") {
      instruction.flow = Flow::EXIT;
      return;
    }
    if (opcode == "bar.sync" && !instruction.is_guarded) {
      instruction.flow = Flow::BARRIER;
      tokens.expect("0");
      return;
    }

    Statement statement;
    std::istringstream parts(opcode);
    getline(parts, statement.name, '.');
    for (std::string modifier; getline(parts, modifier, '.');) statement.modifiers.push_back(modifier);
    if (tokens.peek() != ";") {
      do statement.operands.push_back(parse_operand());
      while (tokens.take(","));
    }
    instruction.action = decode_collective(statement);
    if (instruction.action) instruction.flow = Flow::WHOLE_WARP;
    for (auto decoder : {decode_memory, decode_move, decode_float, decode_integer}) {
      if (!instruction.action) instruction.action = decoder(statement);
    }
    if (!instruction.action) unknown("this instruction");
    if (!statement.modifiers.empty()) unknown("the modifier ." + statement.modifiers[0]);
  }

  Tokens tokens;
  Program program;
  // The address of each variable and parameter, in its own state space.
  std::map<std::string, uint64_t> addresses;

  // These belong to the kernel that is being parsed. `branches` has the label that each branch names.
  Entry* entry = nullptr;
  std::vector<std::map<std::string, Register>> scopes;
  std::map<std::string, size_t> labels;
  std::map<size_t, std::string> branches;
};

}  // namespace

Program parse(const std::string& text) { return Parser(text).parse_module(); }

}  // namespace interpreter
