// Softmax and its logarithm.
#include "lowering/core/forms.h"
#include "lowering/core/lowering.h"

namespace systole::lowering {
namespace {

template <bool kLog>
Value softmax(const Tensor& self, Dim dim, bool half_to_float) {
  const DType result = half_to_float ? f32 : common_float({self});
  // Two copies of what made the input might round differently, and exp would magnify that.
  const Value x = materialized(at_least_1d(self.to(opmath(result))));
  // Shifting by the maximum keeps exp from overflowing.
  const Value shifted = x - forms().softmax_shift(x, dim), e = exp(shifted),
              total = fast_sum(e, {dim}, true);
  return reshape(kLog ? shifted - log(total) : e * (1 / total), self.dims()).to(result);
}

template <bool kLog>
Value softmax_backward(const Tensor& grad, const Tensor& output, Dim dim, DType input_dtype) {
  common_float({grad, output});
  require(grad.dims() == output.dims(), "the gradient has another shape than the output");
  const Value g = at_least_1d(widen(grad)), y = at_least_1d(widen(output));
  return reshape(
             kLog ? g - exp(y) * fast_sum(g, {dim}, true) : y * (g - fast_sum(g * y, {dim}, true)),
             grad.dims())
      .to(input_dtype);
}

const Lowerings lowerings{
    {"_softmax", softmax<false>},
    {"_log_softmax", softmax<true>},
    {"_softmax_backward_data", softmax_backward<false>},
    {"_log_softmax_backward_data", softmax_backward<true>},
};

}  // namespace
}  // namespace systole::lowering
