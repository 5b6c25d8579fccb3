#pragma once

#include "lowering/core/lowering.h"

// Ops whose formula or strides depend on a number that should stay out of the cache key. They have
// two lowerings, and the host chooses at each call (aten/host_ops/alternatives.cpp).
namespace systole::lowering {

struct Alternatives {
  // With the in-place and `out=` forms.
  std::vector<const char*> overloads;
  Lowering special, general;
};

// The special lowering is for an order that has a formula of its own: 0, 1, 2 or an infinity.
std::vector<Alternatives> norm_lowerings();
std::vector<Alternatives> distance_lowerings();
// The special lowering is for a shift by a multiple of the dimension's size.
Alternatives roll_lowerings();

// A number that programs hold as a constant until it changes, as they do a view's offset.
inline Value constant_until_changed(const Tensor& number, DType dtype,
                                    HostFunction function = nullptr) {
  return Context::current().scalar(
      {.dtype = dtype, .sources = {number.source}, .function = std::move(function)},
      Folding::always);
}

// The reciprocal of a norm's order.
inline Value root_for(const Tensor& order, DType dtype) {
  return constant_until_changed(order, dtype, [](auto numbers) { return 1 / numbers[0]; });
}

}  // namespace systole::lowering
