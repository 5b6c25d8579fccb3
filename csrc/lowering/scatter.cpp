// Reading and writing single elements along one dimension: gather and scatter.
#include "lowering/scatter.h"

#include "lowering/lowering.h"

namespace systole::lowering {
namespace {

Addressing along(int64_t dim, int64_t rank) {
  const Dims others = drop(range(rank), {dim});
  return {{dim}, others, others};
}

Value corner(const Value& x, const Dims& sizes) {
  require(x.rank() == std::ssize(sizes), "the index has another rank");
  return slice(x, Dims(x.rank()), sizes, Dims(x.rank(), 1));
}

Value gather_elements(const Tensor& self, Dim dim, const Tensor& index, Unused /*sparse_grad*/) {
  if (index.numel() == 0) return zeros(index.dims(), self.dtype());
  const Value x = at_least_1d(self),
              at = at_least_1d(checked_index(index, x.size(dim), ErrorKind::runtime));
  require(at.rank() == x.rank(), "the index has another rank");
  return reshape(take_along(corner(x, with(at.dims(), dim, x.size(dim))), dim, at), index.dims());
}

Value scatter_elements(const Tensor& self, Dim dim, const Tensor& index, const Tensor& source,
                       const Combiner& combine) {
  require(source.is_number || source.dtype() == self.dtype(), "the source has another dtype");
  if (index.numel() == 0) return self;
  const Value x = at_least_1d(self),
              at = at_least_1d(checked_index(index, x.size(dim), ErrorKind::runtime));
  require(at.rank() == x.rank(), "the index has another rank");
  const Value updates = source.is_number ? broadcast_to(source.checked_to(x.dtype()), at.dims())
                                         : corner(at_least_1d(source), at.dims());
  const DType wide = combine ? opmath(x.dtype()) : x.dtype();
  const Value part = put_along(corner(x, with(at.dims(), dim, x.size(dim))).to(wide), dim, at,
                               updates.to(wide), combine);
  return reshape(dynamic_update_slice(x, part.to(x.dtype()), Values(x.rank(), scalar(i32, 0))),
                 self.dims());
}

Value scatter_replace(const Tensor& self, Dim dim, const Tensor& index, const Tensor& source) {
  return scatter_elements(self, dim, index, source, nullptr);
}

Value scatter_combine(const Tensor& self, Dim dim, const Tensor& index, const Tensor& source,
                      const std::string& how) {
  require(how == "add" || how == "multiply", "unknown reduction");
  return scatter_elements(self, dim, index, source,
                          how == "add" ? Combiner(std::plus<>()) : std::multiplies<>());
}

const Lowerings lowerings{
    {"gather", gather_elements},
    {"scatter.src", scatter_replace},
    {"scatter.value", scatter_replace},
    {"scatter.reduce", scatter_combine},
    {"scatter.value_reduce", scatter_combine},
    {"scatter_add",
     [](const Tensor& self, Dim dim, const Tensor& index, const Tensor& source) {
       return scatter_combine(self, dim, index, source, "add");
     }},
};

}  // namespace

Value take_along(const Value& x, int64_t dim, const Value& index) {
  return gather(x, unsqueeze(index, index.rank()), along(dim, x.rank()));
}

Value put_along(const Value& x, int64_t dim, const Value& index, const Value& updates,
                const Combiner& combine) {
  return scatter(x, unsqueeze(index, index.rank()), updates, along(dim, x.rank()), combine);
}

}  // namespace systole::lowering
