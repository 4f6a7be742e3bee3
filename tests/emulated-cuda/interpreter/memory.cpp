// Loads, stores and asynchronous copies. Every access must be aligned, and inside the state space that it names.
#include <cstring>

#include "statement.h"

namespace interpreter {
namespace {

enum class Space { GENERIC, GLOBAL, SHARED, LOCAL, PARAMETER };

// Where shared and local memory lie among generic addresses. No address of the host is so high.
constexpr uint64_t SHARED_WINDOW = uint64_t(1) << 60, LOCAL_WINDOW = uint64_t(1) << 61;
constexpr uint64_t WINDOW_SIZE = uint64_t(1) << 32;

Space take_space(Statement& statement) {
  if (statement.take("global") || statement.take("const")) return Space::GLOBAL;
  if (statement.take("shared") || statement.take("shared::cta")) return Space::SHARED;
  if (statement.take("local")) return Space::LOCAL;
  if (statement.take("param")) return Space::PARAMETER;
  return Space::GENERIC;
}

bool fits(uint64_t offset, size_t size, size_t room) { return offset <= room && size <= room - offset; }

bool is_module_variable(const Program& program, uint64_t address, size_t size) {
  for (const std::vector<char>& variable : program.variables) {
    if (fits(address - reinterpret_cast<uint64_t>(variable.data()), size, variable.size())) return true;
  }
  return false;
}

// Checks one lane's access, and returns where its bytes are.
char* locate(Warp& warp, unsigned lane, Space space, uint64_t address, size_t size, bool writes) {
  Block& block = warp.block;
  if (space == Space::GENERIC) {
    space = address - SHARED_WINDOW < WINDOW_SIZE  ? Space::SHARED
            : address - LOCAL_WINDOW < WINDOW_SIZE ? Space::LOCAL
                                                   : Space::GLOBAL;
    if (space != Space::GLOBAL) address %= WINDOW_SIZE;
  }
  if (space == Space::SHARED) return block.shared.access(uint32_t(address), size, warp.first_thread + lane, writes);
  if (address & (size - 1)) throw Fault{MISALIGNED_ADDRESS, lane, "a misaligned access"};
  if (space == Space::GLOBAL) {
    char* bytes = reinterpret_cast<char*>(address);
    if (is_device_memory(bytes, size) || (!writes && is_module_variable(block.program, address, size))) return bytes;
  } else if (space == Space::LOCAL) {
    size_t room = block.entry.local_bytes;
    if (fits(address, size, room)) return &warp.local[lane * room + address];
  } else if (!writes && fits(address, size, block.parameters.size())) {
    return &block.parameters[address];
  }
  throw Fault{ILLEGAL_ADDRESS, lane, writes ? "a write out of bounds" : "a read out of bounds"};
}

uint64_t address_of(const Operand& operand, Warp& warp, unsigned lane) {
  return warp[operand.registers[0]][lane] + operand.offset;
}

Action decode_load_or_store(Statement& statement) {
  bool writes = statement.name == "st";
  Space space = take_space(statement);
  // This only chooses a cache.
  statement.take("nc");
  size_t count = statement.take("v2") ? 2 : statement.take("v4") ? 4 : 1;
  Type type = statement.take_type();
  size_t size = type.bits / 8;
  statement.expect_operands(2);
  Operand address = statement.address(writes ? 0 : 1);
  std::vector<Register> values = statement.vector(writes ? 1 : 0, count);
  return [=](Warp& warp, Mask lanes) {
    for_each_lane(lanes, [&](unsigned lane) {
      char* bytes = locate(warp, lane, space, address_of(address, warp, lane), count * size, writes);
      for (size_t i = 0; i < count; i++) {
        uint64_t& value = warp[values[i]][lane];
        if (writes) {
          memcpy(bytes + i * size, &value, size);
        } else {
          memcpy(&value, bytes + i * size, size);
          value = type.extend(value);
        }
      }
    });
  };
}

// Decodes cvta, which turns an address in a state space into a generic one, or with .to the other way.
Action decode_address_conversion(Statement& statement) {
  bool leaves_generic = statement.take("to");
  Space space = take_space(statement);
  if (space == Space::GENERIC || space == Space::PARAMETER) unknown("this state space");
  statement.require("u64");
  uint64_t window = space == Space::SHARED ? SHARED_WINDOW : space == Space::LOCAL ? LOCAL_WINDOW : 0;
  return lanewise<1>(statement, [=](uint64_t a) { return leaves_generic ? a - window : a + window; });
}

// Decodes "cp.async [target], [source], size, source_size". The bytes move only when their group is waited for.
Action decode_copy(Statement& statement) {
  bool bypasses_l1 = statement.take("cg");
  if (!bypasses_l1) statement.require("ca");
  if (take_space(statement) != Space::GLOBAL || take_space(statement) != Space::SHARED) unknown("this direction");
  // This only asks for a prefetch.
  statement.take("L2::128B");
  if (statement.operands.size() != 3) statement.expect_operands(4);
  Operand target = statement.address(0);
  Operand source = statement.address(1);
  Register size = statement.scalar(2);
  Register source_size = statement.scalar(statement.operands.size() - 1);
  return [=](Warp& warp, Mask lanes) {
    for_each_lane(lanes, [&](unsigned lane) {
      AsyncCopies& copies = warp.copies[lane];
      AsyncCopy copy{};
      copy.target = uint32_t(address_of(target, warp, lane));
      copy.source = reinterpret_cast<const char*>(address_of(source, warp, lane));
      copy.size = uint32_t(warp[size][lane]);
      copy.source_size = uint32_t(warp[source_size][lane]);
      copy.group = copies.committed_groups;
      bool is_allowed = copy.size == 16 || (!bypasses_l1 && (copy.size == 4 || copy.size == 8));
      if (!is_allowed || copy.source_size > copy.size) throw Fault{LAUNCH_FAILED, lane, "a copy of an undefined size"};
      if (reinterpret_cast<uint64_t>(copy.source) % copy.size) {
        throw Fault{MISALIGNED_ADDRESS, lane, "a misaligned access"};
      }
      if (copy.source_size && !is_device_memory(copy.source, copy.source_size)) {
        throw Fault{ILLEGAL_ADDRESS, lane, "a read out of bounds"};
      }
      // A GPU may write the target at any time from now on, so this counts as a write too.
      locate(warp, lane, Space::SHARED, copy.target, copy.size, true);
      warp.block.shared.set_copying(copy.target, copy.size, true);
      copies.pending.push_back(copy);
    });
  };
}

// Performs one lane's committed copies, except those of its newest `spared_groups`.
void finish_copies(Warp& warp, unsigned lane, uint64_t spared_groups) {
  AsyncCopies& copies = warp.copies[lane];
  auto copy = copies.pending.begin();
  for (; copy != copies.pending.end() && copy->group + spared_groups < copies.committed_groups; ++copy) {
    warp.block.shared.set_copying(copy->target, copy->size, false);
    char* target = locate(warp, lane, Space::SHARED, copy->target, copy->size, true);
    memset(target, 0, copy->size);
    if (copy->source_size) memcpy(target, copy->source, copy->source_size);
  }
  copies.pending.erase(copies.pending.begin(), copy);
}

Action decode_async(Statement& statement) {
  statement.require("async");
  if (statement.take("commit_group")) {
    statement.expect_operands(0);
    return [](Warp& warp, Mask lanes) {
      for_each_lane(lanes, [&](unsigned lane) { warp.copies[lane].committed_groups++; });
    };
  }
  if (statement.take("wait_group")) {
    statement.expect_operands(1);
    return [spared_groups = statement.scalar(0)](Warp& warp, Mask lanes) {
      for_each_lane(lanes, [&](unsigned lane) { finish_copies(warp, lane, warp[spared_groups][lane]); });
    };
  }
  return decode_copy(statement);
}

}  // namespace

Action decode_memory(Statement& statement) {
  if (statement.name == "ld" || statement.name == "st") return decode_load_or_store(statement);
  if (statement.name == "cvta") return decode_address_conversion(statement);
  if (statement.name == "cp") return decode_async(statement);
  return nullptr;
}

}  // namespace interpreter
