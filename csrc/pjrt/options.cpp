#include "pjrt/options.h"

#include <bit>

#include "base/error.h"

namespace systole::pjrt {
namespace {

// The few pieces of protobuf's wire format that the options need.
std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string integer_field(uint64_t number, uint64_t value) {
  return varint(number << 3) + varint(value);
}

std::string bytes_field(uint64_t number, const std::string& bytes) {
  return varint(number << 3 | 2) + varint(bytes.size()) + bytes;
}

std::string double_field(uint64_t number, double value) {
  std::string bytes = varint(number << 3 | 1);
  for (int shift = 0; shift < 64; shift += 8)
    bytes += static_cast<char>(std::bit_cast<uint64_t>(value) >> shift);
  return bytes;
}

std::string override_proto(const std::string& name, const Option& option) {
  require(!std::holds_alternative<std::vector<int64_t>>(option), name, " cannot be a list");
  if (const auto* text = std::get_if<std::string>(&option)) return bytes_field(1, *text);
  if (const auto* flag = std::get_if<bool>(&option)) return integer_field(2, *flag ? 1 : 0);
  if (const auto* integer = std::get_if<int64_t>(&option)) return integer_field(3, *integer);
  return double_field(4, std::get<double>(option));
}

uint64_t effort_level(const std::string& name, const Option& option) {
  for (uint64_t level = 0; level < 4; ++level) {
    if (option == Option(concat("O", level))) return 10 * level + 9;
  }
  fail(name, " must be O0, O1, O2 or O3");
}

// The build options that make each device a partition. With replicas instead, libtpu aborts on some
// programs for a part of a slice. Nothing in the text is sharded, so the partitioner leaves it
// alone.
std::string partitions_on(const Option& chips) {
  constexpr int kPartitions = 5, kPartitioned = 6, kAssignment = 9, kShardy = 19;
  const auto* text = std::get_if<std::string>(&chips);
  require(text != nullptr, kChips, " must list device ids, as in \"0,1\"");
  std::istringstream list(*text);
  std::string ids;
  uint64_t count = 0;
  for (uint64_t id = 0; list >> id; list.ignore(), ++count)
    ids += bytes_field(3, bytes_field(1, varint(id)));
  require(count > 0, kChips, " lists no device");
  return integer_field(kPartitions, count) + integer_field(kPartitioned, 1) +
         integer_field(kShardy, 1) +
         bytes_field(kAssignment, integer_field(1, 1) + integer_field(2, count) + ids);
}

}  // namespace

std::string compile_options(const Options& overrides) {
  constexpr int kBuildOptions = 3, kReplicas = 4, kPartitions = 5, kPortable = 4, kOverride = 7;
  constexpr int kTupled = 2, kDeviceOrdinal = 1;
  // These two are build options, and not flags.
  const std::map<std::string, int> efforts{{"xla_optimization_level", 24},
                                           {"xla_memory_fitting_level", 25}};
  const bool alone = !overrides.contains(kChips);
  std::string build = integer_field(kReplicas, 1);
  build += alone ? integer_field(kPartitions, 1) : partitions_on(overrides.at(kChips));
  // Left out, it is device 0, on which a GPU's compiler would then time its kernels.
  build += integer_field(kDeviceOrdinal, static_cast<uint64_t>(-1));
  std::string flags;
  for (const auto& [name, option] : overrides) {
    if (name == kChips || name == kSliceShape) continue;
    if (name == kTupledArguments) {
      flags += integer_field(kTupled, 1);
    } else if (const auto effort = efforts.find(name); effort != efforts.end()) {
      build += integer_field(effort->second, effort_level(name, option));
    } else {
      const std::string value = override_proto(name, option);
      flags += bytes_field(kOverride, bytes_field(1, name) + bytes_field(2, value));
    }
  }
  return bytes_field(kBuildOptions, build) + integer_field(kPortable, alone ? 1 : 0) + flags;
}

}  // namespace systole::pjrt
