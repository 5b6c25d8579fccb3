#include "aten/sparse/entries.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>

#include "aten/device/storage.h"
#include "aten/dispatch/kernel.h"
#include "aten/dispatch/signature.h"

namespace systole::aten::sparse {
namespace {

Dims sparse_sizes(const at::Tensor& sparse) {
  return sparse.sizes().slice(0, sparse.sparse_dim()).vec();
}

// The arrays that hold indices in range. An array never changes, so neither does that.
class CheckedArrays {
 public:
  static CheckedArrays& get() {
    static auto& all = *new CheckedArrays;
    return all;
  }

  bool has(const at::Tensor& sparse) {
    const trace::ArrayPtr::weak_type array = array_under(sparse);
    const std::lock_guard lock(mutex_);
    const auto found = views_.find(array);
    return found != views_.end() && found->second == view_of(sparse);
  }

  void add(const at::Tensor& sparse) {
    const trace::ArrayPtr::weak_type array = array_under(sparse);
    const std::lock_guard lock(mutex_);
    if (views_.size() >= next_sweep_) {
      std::erase_if(views_, [](const auto& entry) { return entry.first.expired(); });
      next_sweep_ = 2 * views_.size() + 1;
    }
    if (!array.expired()) views_[array] = view_of(sparse);
  }

 private:
  static trace::ArrayPtr::weak_type array_under(const at::Tensor& sparse) {
    const Allocation& allocation = Place(sparse._indices()).allocation;
    const DeviceLock lock(*allocation.device);
    return allocation.array;
  }

  // Which elements are the indices, and what their range is.
  static Dims view_of(const at::Tensor& sparse) {
    const at::Tensor indices = sparse._indices();
    return join(sparse_sizes(sparse),
                {indices.size(1), indices.stride(0), indices.stride(1), indices.storage_offset()});
  }

  std::mutex mutex_;
  std::map<trace::ArrayPtr::weak_type, Dims, std::owner_less<>> views_;
  size_t next_sweep_ = 0;
};

}  // namespace

at::Tensor indices_of(const at::Tensor& sparse) {
  if (!on_tpu(sparse)) raise_mixed_devices("a sparse op", kTpu, sparse.device());
  at::Tensor indices = sparse._indices();
  if (indices.numel() == 0 || CheckedArrays::get().has(sparse)) return indices;
  return call_op("systole::checked_coordinates", {indices, sparse_sizes(sparse)})[0].toTensor();
}

void note_in_range(const at::Tensor& sparse) {
  if (sparse._indices().numel() > 0) CheckedArrays::get().add(sparse);
}

at::Tensor positions_of(const at::Tensor& sparse) {
  const at::Tensor indices = indices_of(sparse);
  if (sparse.sparse_dim() == 0) return indices.new_zeros({sparse._nnz()});
  at::Tensor positions = indices[0];
  for (int64_t dim = 1; dim < sparse.sparse_dim(); ++dim)
    positions = indices[dim].add(positions, sparse.size(dim));
  return positions;
}

at::Tensor entries_at(const at::Tensor& dense, const at::Tensor& indices) {
  return call_op("systole::entries_at", {dense, indices})[0].toTensor();
}

void add_entries(const at::Tensor& dense, const at::Tensor& indices, const at::Tensor& values,
                 const c10::Scalar& alpha) {
  if (values.numel() > 0) call_op("systole::add_entries_", {dense, indices, values, alpha});
}

at::Tensor summed_by_row(const at::Tensor& rows, const at::Tensor& values, int64_t count) {
  const at::Tensor sums = values.new_zeros(with(values.sizes().vec(), 0, count),
                                           at::toOpMathType(values.scalar_type()));
  add_entries(sums, rows.unsqueeze(0), values);
  return sums.to(values.scalar_type());
}

at::Tensor make_like(const at::Tensor& sparse, const at::Tensor& indices, const at::Tensor& values,
                     bool is_coalesced) {
  return at::_sparse_coo_tensor_unsafe(indices, values, sparse.sizes(),
                                       values.options().layout(at::kSparse), is_coalesced);
}

}  // namespace systole::aten::sparse
