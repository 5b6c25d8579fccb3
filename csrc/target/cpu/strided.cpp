#include "target/cpu/strided.h"

#include <algorithm>

#include "hlo/attributes.h"

namespace systole::target::cpu {
namespace {

using namespace hlo;

// XLA computes just the part of a formula that a slice takes, but a kernel would need it whole.
constexpr int64_t kMostPartsOfBase = 4;

std::optional<Strided> sliced(Strided x, const attr::Slice& slice, const Value& result) {
  for (int64_t dim = 0; dim < result.rank(); ++dim) {
    if (result.size(dim) == size_of(x.dims[dim])) continue;
    if (x.dims[dim].size() != 1) return std::nullopt;
    x.offset += slice.starts[dim] * x.stride(dim);
    x.dims[dim] = merged({{result.size(dim), x.stride(dim) * slice.steps[dim]}});
  }
  return x;
}

// XLA moves a window that would pass an end.
std::optional<Strided> sliced_at(Strided x, std::span<const Value> starts, const Value& result) {
  for (int64_t dim = 0; dim < result.rank(); ++dim) {
    const int64_t room = size_of(x.dims[dim]) - result.size(dim);
    if (room == 0) continue;
    if (x.dims[dim].size() != 1) return std::nullopt;
    const Value shift = clamp(starts[dim].to(i64), 0, room) * x.stride(dim);
    x.shift = x.shift.defined() ? x.shift + shift : shift;
    x.dims[dim] = merged({{result.size(dim), x.stride(dim)}});
  }
  return x;
}

bool may_be_fused(Opcode opcode) {
  return opcode != Opcode::optimization_barrier && opcode != Opcode::custom_call &&
         traits(opcode).algebra != Algebra::contraction && !is_control_flow(opcode);
}

Strided reversed(Strided x, const Dims& dims) {
  for (int64_t dim : dims) {
    for (Axis& axis : x.dims[dim]) {
      x.offset += (axis.size - 1) * axis.stride;
      axis.stride = -axis.stride;
    }
  }
  return x;
}

Strided broadcast(const Strided& x, const Dims& mapping, const Dims& sizes) {
  Strided result{x.base, x.offset, {}, x.shift};
  for (int64_t size : sizes) result.dims.push_back(merged({{size, 0}}));
  for (size_t dim = 0; dim < mapping.size(); ++dim) {
    if (!x.dims[dim].empty()) result.dims[mapping[dim]] = x.dims[dim];
  }
  return result;
}

}  // namespace

Strided Strided::dense(const Value& x) {
  Strided result{x, 0, {}};
  const Dims strides = row_major_strides(x.dims());
  for (int64_t dim = 0; dim < x.rank(); ++dim)
    result.dims.push_back(merged({{x.size(dim), strides[dim]}}));
  return result;
}

Dims Strided::sizes() const {
  Dims all;
  for (const Axes& axes : dims) all.push_back(size_of(axes));
  return all;
}

Dims Strided::memory_order(const Dims& which) const {
  Dims order = range(std::ssize(which));
  std::ranges::stable_sort(order, std::greater<>(),
                           [&](int64_t i) { return std::abs(stride(which[i])); });
  return order;
}

Strided Strided::transposed(const Dims& permutation) const {
  Strided result{base, offset, {}, shift};
  for (int64_t dim : permutation) result.dims.push_back(dims[dim]);
  return result;
}

Axes Strided::axes(const Dims& which) const {
  Axes all;
  for (int64_t dim : which) all.insert(all.end(), dims[dim].begin(), dims[dim].end());
  return merged(all);
}

int64_t Strided::stride(int64_t dim) const {
  return dims[dim].empty() ? 0 : dims[dim].back().stride;
}

std::optional<Strided> Strided::reshaped(const Dims& sizes) const {
  Axes left = all_axes();
  Strided result{base, offset, std::vector<Axes>(sizes.size()), shift};
  for (int64_t dim = std::ssize(sizes); dim-- > 0;) {
    for (int64_t wanted = sizes[dim]; wanted > 1;) {
      Axis& last = left.back();
      const int64_t taken = std::min(wanted, last.size);
      if (std::max(wanted, last.size) % taken != 0) return std::nullopt;
      result.dims[dim].insert(result.dims[dim].begin(), {taken, last.stride});
      wanted /= taken;
      last = {last.size / taken, last.stride * taken};
      if (last.size == 1) left.pop_back();
    }
  }
  return result;
}

Strided StridedRebuilder::shifted_view(const Value& x) const {
  const auto found = views_.find(x.id());
  return found != views_.end() ? found->second : Strided::dense(x);
}

Strided StridedRebuilder::view(const Value& x) const {
  Strided found = shifted_view(x);
  return found.shift.defined() ? Strided::dense(x) : found;
}

Strided StridedRebuilder::before_conversion(Strided x) const {
  const auto found = byte_sources_.find(x.base.id());
  if (found != byte_sources_.end()) x.base = found->second;
  return x;
}

bool StridedRebuilder::is_in_memory(const Value& x) const {
  const auto found = computed_at_.find(x.id());
  return found == computed_at_.end() || found->second < depth_;
}

Value StridedRebuilder::permuted(const Value& x, const Dims& permutation) {
  const Value result = transpose(x, permutation);
  if (result.id() != x.id()) views_.emplace(result.id(), shifted_view(x).transposed(permutation));
  return result;
}

Values StridedRebuilder::follow(const Instruction& instruction, const Values& operands) {
  ++depth_;
  Values results = copy(instruction, operands);
  --depth_;
  for (const Value& result : results) {
    if (may_be_fused(instruction.opcode)) computed_at_[result.id()] = depth_;
  }
  if (operands.empty() || operands[0].numel() == 0 || results[0].numel() == 0) return results;
  if (instruction.opcode == Opcode::convert &&
      (operands[0].dtype() == i8 || operands[0].dtype() == f8e4m3fn) &&
      (results[0].dtype() == bf16 || results[0].dtype() == f32))
    byte_sources_.emplace(results[0].id(), operands[0]);
  if (std::optional<Strided> found = view_after(instruction, operands, results[0]))
    views_.emplace(results[0].id(), std::move(*found));
  return results;
}

std::optional<Strided> StridedRebuilder::view_after(const Instruction& instruction,
                                                    const Values& operands,
                                                    const Value& result) const {
  const auto x = [&] { return shifted_view(operands[0]); };
  const auto can_slice = [&] {
    return is_in_memory(x().base) || result.numel() * kMostPartsOfBase >= x().base.numel();
  };
  switch (instruction.opcode) {
    case Opcode::transpose:
      return x().transposed(attributes_of<attr::Transpose>(instruction).permutation);
    case Opcode::reshape:
      return x().reshaped(result.dims());
    case Opcode::reverse:
      return reversed(x(), attributes_of<attr::Reverse>(instruction).dims);
    case Opcode::broadcast_in_dim:
      return broadcast(x(), attributes_of<attr::Broadcast>(instruction).mapping, result.dims());
    case Opcode::slice:
      return can_slice() ? sliced(x(), attributes_of<attr::Slice>(instruction), result)
                         : std::nullopt;
    case Opcode::dynamic_slice:
      return can_slice() ? sliced_at(x(), std::span(operands).subspan(1), result) : std::nullopt;
    case Opcode::convert:
      return operands[0].dtype() == bf16 && result.dtype() == f32 ? std::optional(x())
                                                                  : std::nullopt;
    default:
      return std::nullopt;
  }
}

}  // namespace systole::target::cpu
