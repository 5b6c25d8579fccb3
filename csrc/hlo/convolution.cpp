#include "hlo/convolution.h"

#include <algorithm>

#include "base/invariant.h"
#include "hlo/attributes.h"

namespace systole::hlo {

Value convolve(const Value& x, const Value& kernel, Window window, Groups groups, DType dtype) {
  const int64_t rank = x.rank() - 2;
  expect(kernel.rank() == x.rank() && kernel.dtype() == x.dtype() &&
             x.size(-1) == kernel.size(-2) * groups.features && x.size(0) % groups.batch == 0 &&
             kernel.size(-1) % (groups.features * groups.batch) == 0,
         "cannot convolve ", x.type(), " with ", kernel.type());
  const auto around = [](int64_t first, const Dims& middle, int64_t last) {
    return join(join({first}, middle), {last});
  };
  window.sizes = pick(kernel.dims(), range(rank));
  const Dims dims = around(x.size(0) / groups.batch,
                           window.resolve(pick(x.dims(), range(1, rank + 1))), kernel.size(-1));
  if (x.numel() == 0 || kernel.numel() == 0 || product(dims) == 0) return zeros(dims, dtype);

  Value input = x;
  // Not every backend's convolution can crop.
  if (std::ranges::min(join(window.low, window.high)) < 0) {
    Dims gaps = window.input_dilations;
    for (int64_t& gap : gaps) --gap;
    input = pad(x, 0, around(0, window.low, 0), around(0, window.high, 0), around(0, gaps, 0));
    window.low = window.high = Dims(rank);
    window.input_dilations = Dims(rank, 1);
  }
  return emit(Opcode::convolution, {input, kernel}, {dtype, dims},
              attr::Convolution{std::move(window), groups, {.matters = x.dtype() != bf16}});
}

}  // namespace systole::hlo
