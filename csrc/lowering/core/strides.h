#pragma once

#include "lowering/core/lowering.h"

// The memory orders that PyTorch gives results. An order lists the dimensions, outermost first.
namespace systole::lowering {

bool is_contiguous(const Tensor& x);
// The order that follows each of the strides in turn, where a stride of 0 has no say.
Dims order_by_strides(const Dims& dims, const std::vector<Dims>& all_strides);
// The operand's strides as it is broadcast to `dims`.
Dims broadcast_strides(const Tensor& operand, const Dims& dims);

// Rules for `ordered`, which get a result's sizes and the op's tensors and numbers.
using OrderRule = Dims (*)(const Dims& dims, const Tensors& operands);

// Elementwise over the first operand alone: the numbers after it are the op's parameters.
Dims as_unary(const Dims& dims, const Tensors& operands);
// Elementwise, where the second operand's order wins over the first's.
Dims second_leads(const Dims& dims, const Tensors& operands);
// As `empty_like` of the first operand, or of the second.
Dims like_first(const Dims& dims, const Tensors& operands);
Dims like_second(const Dims& dims, const Tensors& operands);
Dims contiguous(const Dims& dims, const Tensors& operands);

namespace detail {

template <OrderRule kRule, auto kFormula, class = decltype(kFormula)>
struct Ordered;

template <OrderRule kRule, auto kFormula, class Result, class... Parameters>
struct Ordered<kRule, kFormula, Result (*)(Parameters...)> {
  static Tensors call(Parameters... parameters) {
    Tensors operands;
    const auto note = [&]<class T>(const T& parameter) {
      if constexpr (std::is_base_of_v<Tensor, T>) operands.push_back(parameter);
    };
    (note(parameters), ...);
    Tensors results = as_results(kFormula(parameters...));
    for (Tensor& result : results) result.layout = kRule(result.dims(), operands);
    return results;
  }
};

}  // namespace detail

// For a table's entry: the formula, with its results in the order that the rule gives.
template <OrderRule kRule, auto kFormula>
inline constexpr auto ordered = &detail::Ordered<kRule, kFormula>::call;

}  // namespace systole::lowering
