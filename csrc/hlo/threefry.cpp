#include "hlo/threefry.h"

#include <unordered_map>

#include "hlo/attributes.h"
#include "hlo/rebuilder.h"

namespace systole::hlo {
namespace {

constexpr int64_t kSharingRows = 4;
// Fewer elements gain nothing from a loop of their own.
constexpr int64_t kLeastShared = 1024;

Value quarter(const Value& low, const Value& high, const Value& row) {
  return select((row & 2) == 0, low, high) >> (row & 1) * 16 & (kMaskRange - 1);
}

class MaskExpander final : public Rebuilder {
 public:
  using Rebuilder::Rebuilder;

 private:
  Values rewrite(const Instruction& instruction, const Values& operands) override {
    if (instruction.opcode == Opcode::mask_bits) return {expand(operands)};
    Values results = copy(instruction, operands);
    if (instruction.opcode == Opcode::iota) {
      counts_along_[results[0].id()] = attributes_of<attr::Iota>(instruction).dim;
    } else if (operands.size() == 1 && counts_along_.contains(operands[0].id())) {
      const int64_t dim = counts_along_[operands[0].id()];
      if (instruction.opcode == Opcode::convert) counts_along_[results[0].id()] = dim;
      if (instruction.opcode == Opcode::broadcast_in_dim && operands[0].size(dim) > 1)
        counts_along_[results[0].id()] = attributes_of<attr::Broadcast>(instruction).mapping[dim];
    }
    return results;
  }

  Value expand(const Values& operands) const {
    const Value& row = operands[2];
    const auto found = counts_along_.find(row.id());
    if (found == counts_along_.end() || found->second == row.rank() - 1 ||
        row.size(found->second) < kSharingRows || row.numel() < kLeastShared) {
      const auto [low, high] = threefry({operands[0], operands[1]}, row >> 2, operands[3]);
      return quarter(low, high, row);
    }
    const int64_t dim = found->second, groups = divide_up(row.size(dim), kSharingRows);
    const auto first = [&](int operand) { return narrow(operands[operand], dim, 0, groups); };
    const auto [low, high] = threefry({first(0), first(1)}, first(2), first(3));
    // As one array, since XLA would compute all the rounds again for a second.
    const Value both = unsqueeze(barrier(high.to(u64) << 32 | low.to(u64)), dim + 1);
    const Value all = quarter(both.to(u32), (both >> 32).to(u32),
                              iota(with(both.dims(), dim + 1, kSharingRows), dim + 1, u32));
    return narrow(reshape(all, with(row.dims(), dim, groups * kSharingRows)), dim, 0,
                  row.size(dim));
  }

  // The values whose elements are their own index along a dimension.
  std::unordered_map<Id, int64_t> counts_along_;
};

}  // namespace

std::array<Value, 2> threefry(const std::array<Value, 2>& key, Value a, Value b) {
  constexpr std::array kRotations{13, 15, 26, 6, 17, 29, 16, 24};
  const std::array schedule{key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA};
  for (int round = 0;; ++round) {
    if (const int injection = round / 4; round % 4 == 0) {
      a = a + schedule[injection % 3];
      b = b + (schedule[(injection + 1) % 3] + injection);
    }
    if (round == 20) return {a, b};
    const int rotation = kRotations[round % 8];
    a = a + b;
    b = (b << rotation | b >> (32 - rotation)) ^ a;
  }
}

Value mask_bits(const std::array<Value, 2>& key, const Value& row, const Value& place) {
  const Dims dims = broadcast_dims(row.dims(), place.dims());
  Values operands{key[0], key[1], row, place};
  for (Value& operand : operands) operand = broadcast_to(operand, dims);
  return emit(Opcode::mask_bits, operands, {u32, dims});
}

Function with_mask_formulas(const Function& function) {
  bool has_mask = false;
  for_each_instruction(function.body, [&](const Instruction& instruction) {
    has_mask = has_mask || instruction.opcode == Opcode::mask_bits;
  });
  return has_mask ? MaskExpander(function).rebuild() : function;
}

}  // namespace systole::hlo
