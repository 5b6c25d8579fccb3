#pragma once

#include "lowering/core/tensor.h"

// Special functions that other formulas are made of. All take f32 or f64.
namespace systole::lowering {

Value lgamma(const Value& x);
Value digamma(const Value& x);
// log(rate^count * exp(-rate) / count!), which stays accurate where its terms are huge.
Value log_poisson(const Value& count, const Value& rate);

// The integral over u > 0 of a smooth function that falls off like exp(-u), or faster. It may have
// a pole like 1 / sqrt(u). `integrand` gets a real scalar and gives a value of `type`.
Value integrate(const Type& type, const std::function<Value(const Value& u)>& integrand);

// The integral of the gamma density of shape `a` over the tail beyond `x`, in terms of v = log(t /
// x), weighted by `weight(v)` and relative to the density at `x`. The tail is the upper one where
// `upper`.
struct GammaTail {
  GammaTail(const Value& a, const Value& x);
  Value integral(const std::function<Value(const Value& v)>& weight) const;

  Value a, x, upper;
};

}  // namespace systole::lowering
