// Sums, means, extremes, variances and norms over dimensions.
#include "lowering/reduction/reduce.h"

#include "lowering/core/alternatives.h"
#include "lowering/core/forms.h"

namespace systole::lowering {
namespace {

using Over = std::optional<Dims>;

// XLA's CPU backend stores the whole operand of a long reduction, however cheap it is to compute,
// unless two arrays are reduced together. That is slower, so it is kept for so many elements.
constexpr int64_t kLeastUncopied = 1 << 23;

Value total(const Tensor& self, const Over& dims, bool keepdim, std::optional<DType> dtype) {
  const DType result = accumulated_type(self, dtype);
  const Dims summed = wrap_dims(dims, self.rank());
  if (result == i64 && !is_inexact(self.dtype())) return integer_sum(self, summed, keepdim);
  // Columns are summed for a bias's gradient, of an array that other ops need in memory anyway.
  const Tensor x = contains(summed, self.rank() - 1) ? self : Tensor(materialized(self));
  return fast_sum(accumuland(x, result), summed, keepdim).to(result);
}

Value nansum(const Tensor& self, const Over& dims, bool keepdim, std::optional<DType> dtype) {
  require(!is_complex(self.dtype()), "not defined for complex numbers");
  return total(select(is_nan(self), 0, self), dims, keepdim, dtype);
}

Value trace(const Tensor& self) {
  require(self.rank() == 2 && self.dtype() != pred, "a trace needs a matrix of numbers");
  return total(select(iota(self.dims(), 0) == iota(self.dims(), 1), self, 0), {}, false, {});
}

Value multiplied(const Tensor& self, const Over& dims, bool keepdim, std::optional<DType> dtype) {
  const DType result = accumulated_type(self, dtype);
  return prod(accumuland(self, result), wrap_dims(dims, self.rank()), keepdim).to(result);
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

Values aminmax(const Tensor& self, std::optional<Dim> dim, bool keepdim) {
  const Dims dims = dim ? Dims{*dim} : Dims{};
  return {extreme<false>(self, dims, keepdim), extreme<true>(self, dims, keepdim)};
}

// The first extreme and its position, found without storing an index for each element.
template <bool kMax>
Values first_extreme_in_pairs(const Value& x, const Value& position, int64_t dim) {
  const auto better = [](const Values& a, const Values& b) {
    const Value beats = (kMax ? a[0] > b[0] : a[0] < b[0]) | (is_nan(a[0]) & ~is_nan(b[0]));
    const Value ties = (a[0] == b[0]) | (is_nan(a[0]) & is_nan(b[0]));
    const Value wins = beats | (ties & (a[1] < b[1]));
    return Values{select(wins, a[0], b[0]), select(wins, a[1], b[1])};
  };
  const Value worst = kMax ? lowest(x.dtype()) : highest(x.dtype());
  return reduce({x, position}, {worst, highest(position.dtype())}, {dim}, better);
}

// The first extreme along `dim` and its index. A NaN beats any number.
template <bool kMax>
Values extreme_at(const Tensor& self, Dim dim, bool keepdim) {
  const Value x = at_least_1d(self), best = extreme<kMax>(x, Dims{dim}, true);
  const DType counter = index_type(x.size(dim));
  const Value position = iota(x.dims(), dim, counter);
  const Values both =
      x.numel() >= kLeastUncopied && item_size(x.dtype()) < item_size(counter)
          ? first_extreme_in_pairs<kMax>(widen(x), position, dim)
          : Values{best, amin(select((x == best) | is_nan(x), position, highest(counter)), {dim})};
  const Dims dims = reduced_dims(self, wrap_dims(Dims{dim}, self.rank()), keepdim);
  return {reshape(both[0], dims).to(x.dtype()), reshape(both[1], dims).to(i64)};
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

Values assert_true(const Tensor& self, const std::string& message) {
  require(self.numel() == 1, "only a tensor of one element is true or false");
  raise_if(~self.to(pred), ErrorKind::runtime, message.empty() ? "Assertion is failed" : message);
  return {};
}

Value count_nonzero(const Tensor& self, const Dims& dims) {
  return total(self.to(pred), dims, false, i64);
}

// The exclusive or of the elements' bits, as int64 or float64.
Value hash(const Tensor& self, const Dims& over, bool keepdim, int64_t mode) {
  const Dims dims = wrap_dims(over, self.rank());
  require(mode == 0 && !is_complex(self.dtype()) && product(pick(self.dims(), dims)) > 0,
          "no such hash");
  require(!is_float(self.dtype()) || facts().has_ieee_float64, "a TPU has no IEEE float64");
  const Value bits = is_float(self.dtype()) ? bitcast(self.to(f64), u64) : self.to(i64).to(u64);
  return reduce(bits, 0, dims, std::bit_xor<>(), keepdim);
}

template <bool kRoot>
Values spread_and_mean(const Tensor& self, const Over& over, std::optional<double> correction,
                       bool keepdim) {
  const DType dtype = common_float({self}, true), result = destination_dtype(real_type(dtype));
  require(is_inexact(result), "a variance needs floats");
  const Dims dims = wrap_dims(over, self.rank());
  const Value x = widen(self), centre = centre_of(x, dims), centred = x - centre;
  const double freedom =
      static_cast<double>(product(pick(x.dims(), dims))) - correction.value_or(1);
  const auto variance = [&](const Value& deviations) {
    return sum(squared_magnitude(deviations), dims, true) / std::max(freedom, 0.0);
  };
  const auto deviation = [&] {
    // The squares may leave float32's range where their root does not.
    const Value largest = amax(abs(centred), dims, true);
    const Value unit =
        select(largest > 0x1p40, 0x1p80, select(largest < 0x1p-40, 0x1p-80, full_like(largest, 1)));
    return sqrt(variance(centred * (1 / unit).to(x.dtype()))) * unit;
  };
  const Dims shape = reduced_dims(x, dims, keepdim);
  return {reshape(kRoot ? deviation() : variance(centred), shape).to(result),
          reshape(centre, shape).to(dtype)};
}

template <bool kRoot>
Value spread(const Tensor& self, const Over& dims, std::optional<double> correction, bool keepdim) {
  return spread_and_mean<kRoot>(self, dims, correction, keepdim)[0];
}

Value norm(const Value& x, double order, const Dims& dims, bool keepdim) {
  require((order >= 0 && order != kInfinity) || product(pick(x.dims(), dims)) > 0,
          "this norm has no identity");
  const Value size = abs(x);
  if (order == 0) return sum((size != 0).to(size.dtype()), dims, keepdim);
  if (order == 1 || product(pick(x.dims(), dims)) == 1) return sum(size, dims, keepdim);
  if (order == 2) return sqrt(sum(squared_magnitude(x), dims, keepdim));
  if (order == kInfinity) return amax(size, dims, keepdim);
  if (order == -kInfinity) return amin(size, dims, keepdim);
  return power(sum(power(size, order), dims, keepdim), 1 / order);
}

// For a finite order other than 0, 1 and 2.
Value norm(const Value& x, const Tensor& order, const Dims& dims, bool keepdim) {
  const int64_t count = product(pick(x.dims(), dims));
  if (count == 0)
    guard_positive(
        order,
        "a norm of negative order has no identity, so it cannot be taken over an empty dimension");
  const Value size = abs(x);
  if (count == 1) return sum(size, dims, keepdim);
  return power(sum(power(size, constant_until_changed(order, size.dtype())), dims, keepdim),
               root_for(order, size.dtype()));
}

Value scaled_to_limit(const Value& x, const Value& size, const Tensor& limit) {
  const Value most = limit.to(size.dtype());
  return x * select(size > most, most / (size + 1e-7), 1).to(x.dtype());
}

template <class Order>
Value vector_norm(const Tensor& self, const Order& order, const Over& over, bool keepdim,
                  std::optional<DType> asked) {
  const DType dtype = asked.value_or(common_float({self}, true));
  require(is_complex(dtype) == is_complex(common_float({self}, true)) &&
              promote(self.dtype(), dtype) == dtype,
          "a norm's dtype must hold its input's");
  return norm(self.to(opmath(dtype)), order, wrap_dims(over, self.rank()), keepdim)
      .to(real_type(dtype));
}

Value norm_as(const Tensor& self, std::optional<double> order, const Over& dims, bool keepdim,
              std::optional<DType> dtype) {
  return vector_norm(self, order.value_or(2), dims, keepdim, dtype);
}

template <class Order>
Value plain_norm(const Tensor& self, const Order& order, const Over& dims, bool keepdim) {
  if constexpr (std::is_same_v<Order, Tensor>) {
    return vector_norm(self, order, dims, keepdim, {});
  } else {
    return norm_as(self, order, dims, keepdim, {});
  }
}

template <class Order>
Value renorm(const Tensor& self, const Order& order, Dim dim, const Tensor& limit) {
  const DType result = common_float({self}, true);
  require(self.rank() > 1, "renorm needs two dimensions");
  if constexpr (std::is_same_v<Order, Tensor>) {
    guard_positive(order, "renorm: non-positive-norm not supported");
  } else {
    require(order > 0, "renorm needs a positive order");
  }
  guard_not_negative(limit, "renorm: expected maxnorm to be >= 0");
  const Value x = widen(self);
  return scaled_to_limit(x, norm(x, order, drop(range(x.rank()), {dim}), true), limit).to(result);
}

const Lowerings lowerings{
    {"sum.dim_IntList", total},
    {"nansum", nansum},
    {"trace", trace},
    {"mean.dim", average},
    {"prod", [](const Tensor& self,
                std::optional<DType> dtype) { return multiplied(self, {}, false, dtype); }},
    {"prod.dim_int",
     [](const Tensor& self, Dim dim, bool keepdim, std::optional<DType> dtype) {
       return multiplied(self, Dims{dim}, keepdim, dtype);
     }},
    {"amax", extreme<true>},
    {"amin", extreme<false>},
    {"aminmax", aminmax},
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
    {"_assert_async.msg", assert_true},
    {"_assert_async",
     [](const Tensor& self) {
       return assert_true(self, "Expected Tensor with single nonzero value, but got zero");
     }},
    {"hash_tensor", hash},
    {"count_nonzero.dim_IntList", count_nonzero},
    {"var.correction", spread<false>},
    {"std.correction", spread<true>},
    {"var_mean.correction", spread_and_mean<false>},
    {"std_mean.correction", spread_and_mean<true>},
};

}  // namespace

std::vector<Alternatives> norm_lowerings() {
  return {
      {{"linalg_vector_norm", "linalg_vector_norm.out", "norm.ScalarOpt_dim_dtype",
        "norm.dtype_out"},
       {"norm", norm_as},
       {"norm", vector_norm<Tensor>}},
      {{"norm.ScalarOpt_dim", "norm.out"},
       {"norm", plain_norm<std::optional<double>>},
       {"norm", plain_norm<Tensor>}},
      {{"renorm", "renorm_", "renorm.out"}, {"renorm", renorm<double>}, {"renorm", renorm<Tensor>}},
  };
}

Value mean(const Value& x, const Dims& dims, bool keepdim) {
  return fast_sum(x, dims, keepdim) / product(pick(x.dims(), dims));
}

Value corrected_mean(const Value& rough, const Value& mean_error) {
  return select(is_finite(mean_error), rough + mean_error, rough);
}

Value centre_of(const Value& x, const Dims& dims) {
  const Value rough = mean(x, dims, true);
  return corrected_mean(rough, mean(x - rough, dims, true));
}

DType accumulated_type(const Tensor& self, std::optional<DType> asked) {
  return asked.value_or(destination_dtype(is_inexact(self.dtype()) ? self.dtype() : i64));
}

Value accumuland(const Tensor& self, DType result) {
  // Counting a mask needs no 64-bit arithmetic.
  if (self.dtype() == pred && result == i64) return self.to(index_type(self.numel()));
  return self.to(result).to(opmath(result));
}

Value integer_sum(const Value& x, const Dims& dims, bool keepdim) {
  if (x.numel() < kLeastUncopied || item_size(x.dtype()) == 8)
    return sum(accumuland(x, i64), dims, keepdim).to(i64);
  // The sum's two halves, each in 32 bits.
  const Value low = x.to(u32), none = scalar(u32, 0);
  const Value high =
      x.dtype() == pred || is_unsigned(x.dtype()) ? zeros_like(low) : (x.to(i32) >> 31).to(u32);
  const Values halves =
      reduce({low, high}, {none, none}, dims, [](const Values& a, const Values& b) {
        const Value lower = a[0] + b[0];
        return Values{lower, a[1] + b[1] + (lower < a[0]).to(u32)};
      });
  return reshape(halves[1].to(i64) << 32 | halves[0].to(i64), reduced_dims(x, dims, keepdim));
}

Value limit_norm(const Value& x, double order, const Dims& dims, const Tensor& limit) {
  return scaled_to_limit(x, norm(x, order, dims, true), limit);
}

}  // namespace systole::lowering
