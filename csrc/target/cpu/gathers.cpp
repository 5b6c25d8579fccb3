#include "target/cpu/gathers.h"

#include "hlo/attributes.h"
#include "hlo/rebuilder.h"

namespace systole::target::cpu {
namespace {

using namespace hlo;

constexpr int64_t kLeastElements = 4096;

class GatherRewriter final : public Rebuilder {
 public:
  using Rebuilder::Rebuilder;

 private:
  Values rewrite(const Instruction& instruction, const Values& operands) override {
    if (instruction.opcode != Opcode::gather) return copy(instruction, operands);
    return {take(instruction, operands[0], operands[1])};
  }

  // Unless the indexed dimension leads, XLA transposes all of `x` and the result. So the dimensions
  // before it become part of the index.
  Value take(const Instruction& instruction, const Value& given, const Value& indices) {
    const Type result = type_of(instruction.results[0]);
    if (result.numel() < kLeastElements) return copy(instruction, {given, indices})[0];
    // XLA would compute an element of a formula each time that it is taken.
    const Value x = result.numel() > given.numel() ? barrier(given) : given;
    const Addressing& addressing = attributes_of<attr::Gather>(instruction).indexing.addressing;
    if (addressing.indexed.size() != 1 || addressing.indexed[0] == 0 || !addressing.batch.empty() ||
        x.numel() > INT32_MAX)
      return copy(instruction, {x, indices})[0];
    const int64_t dim = addressing.indexed[0], count = indices.rank() - 1;
    const Dims outer = pick(x.dims(), range(dim)), inner = drop(x.dims(), range(dim + 1));
    const Value index = barrier(clamp(indices.to(i64), 0, x.size(dim) - 1).to(i32));
    const Value row = flat_iota(join(outer, Dims(count + 1, 1))) * x.size(dim) + index;
    const Value taken =
        gather(reshape(x, inserted(inner, 0, product(outer) * x.size(dim))), row, {{0}});
    return transpose(
        taken, join(join(range(dim, dim + count), range(dim)), range(dim + count, taken.rank())));
  }
};

}  // namespace

Function with_row_gathers(const Function& function) { return GatherRewriter(function).rebuild(); }

}  // namespace systole::target::cpu
