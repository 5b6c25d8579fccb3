// Sums, elementwise products and masks of sparse COO tensors, made of ops on their dense parts.
#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/native/SparseTensorUtils.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/_sparse_broadcast_to.h>
#include <ATen/ops/_unique2.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include "aten/device/common.h"
#include "aten/sparse/entries.h"

namespace systole::aten::sparse {
namespace {

// The host reads how many entries are left.
at::Tensor coalesce(const at::Tensor& self) {
  const auto [positions, slots, counts] = at::_unique2(positions_of(self), true, true, false);
  std::vector<at::Tensor> rows(self.sparse_dim());
  at::Tensor rest = positions;
  for (int64_t dim = self.sparse_dim() - 1; dim >= 0; --dim) {
    rows[dim] = dim == 0 ? rest : rest.remainder(std::max<int64_t>(self.size(dim), 1));
    if (dim > 0) rest = rest.div(std::max<int64_t>(self.size(dim), 1), "trunc");
  }
  const at::Tensor indices =
      rows.empty() ? positions.new_empty({0, positions.numel()}) : at::stack(rows);
  at::Tensor result =
      make_like(self, indices, summed_by_row(slots, self._values(), positions.numel()), true);
  note_in_range(result);
  return result;
}

at::ScalarType result_type(const at::Tensor& a, const at::Tensor& b, const at::Tensor& out) {
  const at::ScalarType type = at::result_type(a, b);
  TORCH_CHECK(c10::canCast(type, out.scalar_type()), "Can't convert result type ", type,
              " to output ", out.scalar_type());
  return type;
}

// `out` gets new parts, so that a saved copy of it keeps its value.
at::Tensor& assign(at::Tensor& out, const at::Tensor& result) {
  TORCH_CHECK(out.is_sparse() && out.device() == result.device(), "Expected a sparse result on ",
              result.device(), ", but got one of layout ", out.layout(), " on ", out.device());
  at::SparseTensorImpl& parts = *at::sparse::get_sparse_impl(out);
  parts.raw_resize_(result.sparse_dim(), result.dense_dim(), result.sizes());
  parts.set_indices_and_values_unsafe(result._indices(), result._values().to(out.scalar_type()));
  parts.set_coalesced(result.is_coalesced());
  return out;
}

void check_alike(const char* name, const at::Tensor& a, const at::Tensor& b) {
  TORCH_CHECK(a.sizes() == b.sizes(), name, ": expected tensors of the same size, but got ",
              a.sizes(), " and ", b.sizes());
  TORCH_CHECK(!a.is_sparse() || !b.is_sparse() || a.sparse_dim() == b.sparse_dim(), name,
              ": expected the same number of sparse dimensions, but got ", a.sparse_dim(), " and ",
              b.sparse_dim());
}

at::Tensor& add(const at::Tensor& self, const at::Tensor& other, const c10::Scalar& alpha,
                at::Tensor& out) {
  TORCH_CHECK(other.is_sparse(),
              "add(sparse, dense) is not supported. Use add(dense, sparse) instead.");
  check_alike("add", self, other);
  const at::ScalarType type = result_type(self, other, out);
  if (!self.is_sparse()) {
    if (!out.is_same(self)) out.resize_as_(self).copy_(self);
    add_entries(out, indices_of(other), other._values(), alpha);
    return out;
  }
  const at::Tensor added = other._values().to(type);
  const at::Tensor both =
      make_like(self, at::cat({self._indices(), other._indices()}, 1),
                at::cat({self._values().to(type), alpha.equal(1) ? added : added * alpha}), false);
  // As on the CPU. Otherwise a momentum would grow with each step.
  return assign(out, self.is_coalesced() && other.is_coalesced() ? both.coalesce() : both);
}

// Which of the mask's entries a sparse tensor has too, and its values there.
struct Lookup {
  Lookup(const at::Tensor& source, const at::Tensor& mask) {
    const at::Tensor unique = source.coalesce(), wanted = positions_of(mask);
    if (unique._nnz() == 0) {
      found = wanted.new_zeros(wanted.sizes(), at::kBool);
      values = unique._values().new_zeros(mask._values().sizes());
      return;
    }
    const at::Tensor positions = positions_of(unique);
    const at::Tensor place = at::searchsorted(positions, wanted).clamp_max(unique._nnz() - 1);
    found = entries_at(positions, place.unsqueeze(0)) == wanted;
    values =
        at::where(found.view(with(Dims(source.dense_dim() + 1, 1), 0, -1)),
                  entries_at(unique._values(), place.unsqueeze(0)), unique._values().new_zeros({}));
  }

  at::Tensor found, values;
};

at::Tensor broadcast_to(const at::Tensor& x, const Dims& sizes) {
  if (x.sizes() == sizes) return x;
  return x.is_sparse() ? at::_sparse_broadcast_to(x, sizes) : x.expand(sizes);
}

at::Tensor& multiply(const at::Tensor& self, const at::Tensor& other, at::Tensor& out) {
  const at::ScalarType type = result_type(self, other, out);
  const bool leads = self.is_sparse() && (self.dim() > 0 || !other.is_sparse());
  at::Tensor sparse = leads ? self : other, factor = leads ? other : self;
  if (factor.dim() == 0) {
    const at::Tensor values = sparse._values().to(type) * factor.to_dense();
    return assign(out, make_like(sparse, sparse._indices().clone(), values, sparse.is_coalesced()));
  }
  const Dims sizes = at::infer_size(sparse.sizes(), factor.sizes());
  TORCH_CHECK(!out.is_same(self) || self.sizes() == sizes, "output with shape ", self.sizes(),
              " doesn't match the broadcast shape ", at::IntArrayRef(sizes));
  sparse = broadcast_to(sparse, sizes);
  factor = broadcast_to(factor, sizes);
  if (!factor.is_sparse()) {
    const at::Tensor indices = indices_of(sparse);
    const at::Tensor values = sparse._values().to(type) * entries_at(factor, indices);
    return assign(out, make_like(sparse, indices.clone(), values, sparse.is_coalesced()));
  }
  check_alike("mul", sparse, factor);
  const at::Tensor unique = sparse.coalesce();
  const Lookup lookup(factor, unique);
  const at::Tensor kept = lookup.found.nonzero().squeeze(1);
  const at::Tensor values = (unique._values().to(type) * lookup.values).index_select(0, kept);
  return assign(out, make_like(unique, unique._indices().index_select(1, kept), values, true));
}

at::Tensor masked(const at::Tensor& self, const at::Tensor& mask) {
  TORCH_CHECK(mask.is_sparse(), "sparse_mask(): expected a sparse mask, but got ", mask.layout());
  check_alike("sparse_mask()", self, mask);
  const at::Tensor indices = indices_of(mask);
  return make_like(mask, indices.clone(),
                   self.is_sparse() ? Lookup(self, mask).values : entries_at(self, indices),
                   mask.is_coalesced());
}

TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, m) {
  m.impl("_coalesce", coalesce);
  m.impl("add.out", add);
  m.impl("mul.out", multiply);
  m.impl("sparse_mask", masked);
}

}  // namespace
}  // namespace systole::aten::sparse
