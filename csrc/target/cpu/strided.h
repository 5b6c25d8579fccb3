#pragma once

#include <optional>
#include <unordered_map>

#include "hlo/rebuilder.h"
#include "target/cpu/kernels/axes.h"

namespace systole::target::cpu {

// Where an array's elements lie in another, from which only transposes, reshapes, slices and the
// like lead to it. A kernel reads them there, so that XLA need not copy them.
struct Strided {
  // The array itself.
  static Strided dense(const hlo::Value& x);

  Dims sizes() const;
  // The axes of these dimensions, in their order.
  Axes axes(const Dims& which) const;
  Axes all_axes() const { return axes(range(std::ssize(dims))); }
  // Of the dimension's innermost axis, and 0 if it has none.
  int64_t stride(int64_t dim) const;
  // The order in which these dimensions lie in memory, outermost first, as places in the list.
  Dims memory_order(const Dims& which) const;
  Strided transposed(const Dims& permutation) const;
  // Nothing if strides cannot say it.
  std::optional<Strided> reshaped(const Dims& sizes) const;

  // It is of bfloat16 if the array was widened from that.
  hlo::Value base;
  int64_t offset = 0;
  // A reshape may join axes that are not adjacent into one dimension.
  std::vector<Axes> dims;
  // An i64 scalar that adds to the offset, after a dynamic slice.
  hlo::Value shift = {};
};

// A pass that knows where each of the new function's values lies.
class StridedRebuilder : public hlo::Rebuilder {
 public:
  using Rebuilder::Rebuilder;

  Strided shifted_view(const hlo::Value& x) const;
  // With no shift.
  Strided view(const hlo::Value& x) const;
  // The same view of the int8 or float8 that its floats are converted from, if they are.
  Strided before_conversion(Strided x) const;
  // Whether XLA stores it anyway, and would not compute it inside its users.
  bool is_in_memory(const hlo::Value& x) const;
  // `transpose`, whose result is known as a view.
  hlo::Value permuted(const hlo::Value& x, const Dims& permutation);

 protected:
  bool is_in_region() const { return depth_ > 0; }
  // `copy`, which takes note of the results.
  hlo::Values follow(const hlo::Instruction& instruction, const hlo::Values& operands);

 private:
  std::optional<Strided> view_after(const hlo::Instruction& instruction,
                                    const hlo::Values& operands, const hlo::Value& result) const;

  std::unordered_map<hlo::Id, Strided> views_;
  // For the values that XLA may fuse: how many regions enclose them.
  std::unordered_map<hlo::Id, int> computed_at_;
  // For the floats that are converted from one of those two.
  std::unordered_map<hlo::Id, hlo::Value> byte_sources_;
  int depth_ = 0;
};

}  // namespace systole::target::cpu
