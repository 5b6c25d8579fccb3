// Sums, means, extremes, variances and norms over dimensions.
#include "lowering/reduce.h"

#include "lowering/lowering.h"

namespace systole::lowering {
namespace {

using Over = std::optional<Dims>;

Value total(const Tensor& self, const Over& dims, bool keepdim, std::optional<DType> dtype) {
  const DType result = accumulated_type(self, dtype);
  return sum(self.to(result).to(opmath(result)), wrap_dims(dims, self.rank()), keepdim).to(result);
}

Value multiplied(const Tensor& self, const Over& dims, bool keepdim, std::optional<DType> dtype) {
  const DType result = accumulated_type(self, dtype);
  return prod(self.to(result).to(opmath(result)), wrap_dims(dims, self.rank()), keepdim).to(result);
}

Value average(const Tensor& self, const Over& dims, bool keepdim, std::optional<DType> dtype) {
  require(is_inexact(dtype.value_or(self.dtype())), "a mean needs floats");
  const DType result = accumulated_type(self, dtype);
  require(is_inexact(result), "a mean needs floats");
  return mean(self.to(opmath(result)), wrap_dims(dims, self.rank()), keepdim).to(result);
}

template <bool kMax>
Value extreme(const Tensor& self, const Over& over, bool keepdim) {
  const Dims dims = wrap_dims(over, self.rank());
  require(product(pick(self.dims(), dims)) > 0, "no element to choose");
  return kMax ? amax(self, dims, keepdim) : amin(self, dims, keepdim);
}

// The first extreme along `dim` and its index. A NaN beats any number.
template <bool kMax>
Values extreme_at(const Tensor& self, Dim dim, bool keepdim) {
  const Value x = at_least_1d(self), best = extreme<kMax>(x, Dims{dim}, true);
  const DType counter = x.size(dim) > INT32_MAX ? i64 : i32;
  const Value index =
      amin(select((x == best) | is_nan(x), iota(x.dims(), dim, counter), highest(counter)), {dim});
  const Dims dims = reduced_dims(self, wrap_dims(Dims{dim}, self.rank()), keepdim);
  return {reshape(best, dims), reshape(index, dims).to(i64)};
}

template <bool kMax>
Value extreme_index(const Tensor& self, std::optional<Dim> dim, bool keepdim) {
  require(self.dtype() != pred, "not defined for bool");
  if (dim) return extreme_at<kMax>(self, *dim, keepdim)[1];
  return reshape(extreme_at<kMax>(flatten(self), {0}, false)[1],
                 reduced_dims(self, range(self.rank()), keepdim));
}

// Unlike the other reductions, these reduce nothing over an empty list of dimensions.
template <bool kAny>
Value quantify(const Tensor& self, const Over& over, bool keepdim) {
  const Dims dims = over && over->empty() ? Dims{} : wrap_dims(over, self.rank());
  const DType result = destination_dtype(self.dtype() == u8 ? u8 : pred);
  require(result == pred || result == u8, "the result must be bool");
  return (kAny ? amax(self.to(pred), dims, keepdim) : amin(self.to(pred), dims, keepdim))
      .to(result);
}

Value count_nonzero(const Tensor& self, const Dims& dims) {
  return sum(self.to(pred).to(self.numel() > INT32_MAX ? i64 : i32), wrap_dims(dims, self.rank()))
      .to(i64);
}

Value squared_size(const Value& x) {
  return is_complex(x.dtype()) ? real(x) * real(x) + imag(x) * imag(x) : x * x;
}

template <bool kRoot>
Values spread_and_mean(const Tensor& self, const Over& over, std::optional<double> correction,
                       bool keepdim) {
  const DType dtype = common_float({self}, true), result = destination_dtype(real_type(dtype));
  require(is_inexact(result), "a variance needs floats");
  const Dims dims = wrap_dims(over, self.rank());
  const Value x = widen(self), centre = mean(x, dims, true);
  const double freedom =
      static_cast<double>(product(pick(x.dims(), dims))) - correction.value_or(1);
  const Value variance = sum(squared_size(x - centre), dims, keepdim) / std::max(freedom, 0.0);
  return {(kRoot ? sqrt(variance) : variance).to(result),
          reshape(centre, variance.dims()).to(dtype)};
}

template <bool kRoot>
Value spread(const Tensor& self, const Over& dims, std::optional<double> correction, bool keepdim) {
  return spread_and_mean<kRoot>(self, dims, correction, keepdim)[0];
}

Value vector_norm(const Tensor& self, double order, const Over& over, bool keepdim,
                  std::optional<DType> asked) {
  const DType dtype = asked.value_or(common_float({self}, true));
  require(is_complex(dtype) == is_complex(common_float({self}, true)) &&
              promote(self.dtype(), dtype) == dtype,
          "a norm's dtype must hold its input's");
  const Dims dims = wrap_dims(over, self.rank());
  require((order >= 0 && order != kInfinity) || product(pick(self.dims(), dims)) > 0,
          "this norm has no identity");
  const Value x = self.to(opmath(dtype)), size = abs(x);
  const auto norm = [&] {
    if (order == 0) return sum((size != 0).to(size.dtype()), dims, keepdim);
    if (order == 1 || product(pick(x.dims(), dims)) == 1) return sum(size, dims, keepdim);
    if (order == 2) return sqrt(sum(squared_size(x), dims, keepdim));
    if (order == kInfinity) return amax(size, dims, keepdim);
    if (order == -kInfinity) return amin(size, dims, keepdim);
    return power(sum(power(size, order), dims, keepdim), 1 / order);
  };
  return norm().to(real_type(dtype));
}

Value cumulative(const Tensor& self, Dim dim, std::optional<DType> dtype, int identity,
                 const Combiner& combine) {
  const DType result = accumulated_type(self, dtype);
  return reshape(scan(at_least_1d(self.to(result).to(opmath(result))), identity, dim, combine),
                 self.dims())
      .to(result);
}

const Lowerings lowerings{
    {"sum.dim_IntList", total},
    {"mean.dim", average},
    {"prod", [](const Tensor& self,
                std::optional<DType> dtype) { return multiplied(self, {}, false, dtype); }},
    {"prod.dim_int",
     [](const Tensor& self, Dim dim, bool keepdim, std::optional<DType> dtype) {
       return multiplied(self, Dims{dim}, keepdim, dtype);
     }},
    {"amax", extreme<true>},
    {"amin", extreme<false>},
    {"max", [](const Tensor& self) { return extreme<true>(self, {}, false); }},
    {"min", [](const Tensor& self) { return extreme<false>(self, {}, false); }},
    {"max.dim", extreme_at<true>},
    {"min.dim", extreme_at<false>},
    {"argmax", extreme_index<true>},
    {"argmin", extreme_index<false>},
    {"any", [](const Tensor& self) { return quantify<true>(self, {}, false); }},
    {"all", [](const Tensor& self) { return quantify<false>(self, {}, false); }},
    {"any.dim", [](const Tensor& self, Dim dim,
                   bool keepdim) { return quantify<true>(self, Dims{dim}, keepdim); }},
    {"all.dim", [](const Tensor& self, Dim dim,
                   bool keepdim) { return quantify<false>(self, Dims{dim}, keepdim); }},
    {"any.dims", quantify<true>},
    {"all.dims", quantify<false>},
    {"count_nonzero.dim_IntList", count_nonzero},
    {"var.correction", spread<false>},
    {"std.correction", spread<true>},
    {"var_mean.correction", spread_and_mean<false>},
    {"std_mean.correction", spread_and_mean<true>},
    {"linalg_vector_norm", vector_norm},
    {"norm.ScalarOpt_dim",
     [](const Tensor& self, std::optional<double> order, const Dims& dims, bool keepdim) {
       return vector_norm(self, order.value_or(2), dims, keepdim, {});
     }},
    {"norm.ScalarOpt_dim_dtype",
     [](const Tensor& self, std::optional<double> order, const Dims& dims, bool keepdim,
        DType dtype) { return vector_norm(self, order.value_or(2), dims, keepdim, dtype); }},
    {"cumsum",
     [](const Tensor& self, Dim dim, std::optional<DType> dtype) {
       return cumulative(self, dim, dtype, 0, std::plus<>());
     }},
    {"cumprod",
     [](const Tensor& self, Dim dim, std::optional<DType> dtype) {
       return cumulative(self, dim, dtype, 1, std::multiplies<>());
     }},
};

}  // namespace

Dims reduced_dims(const Value& x, const Dims& dims, bool keepdim) {
  Dims kept = x.dims();
  for (int64_t dim : dims) kept[dim] = 1;
  return keepdim ? kept : drop(kept, dims);
}

Value mean(const Value& x, const Dims& dims, bool keepdim) {
  return sum(x, dims, keepdim) / product(pick(x.dims(), dims));
}

DType accumulated_type(const Tensor& self, std::optional<DType> asked) {
  return asked.value_or(destination_dtype(is_inexact(self.dtype()) ? self.dtype() : i64));
}

}  // namespace systole::lowering
