#pragma once

#include <ATen/core/Tensor.h>

// The parts of a sparse COO tensor, and dense tensors at its indices.
namespace systole::aten::sparse {

// Its indices, which fail if one is out of range. Those that are known to be in range get no check.
at::Tensor indices_of(const at::Tensor& sparse);
// For indices that were computed from others that had been checked.
void note_in_range(const at::Tensor& sparse);

// The entries' positions, in row-major order of the sparse dimensions.
at::Tensor positions_of(const at::Tensor& sparse);

at::Tensor entries_at(const at::Tensor& dense, const at::Tensor& indices);
void add_entries(const at::Tensor& dense, const at::Tensor& indices, const at::Tensor& values,
                 const c10::Scalar& alpha = 1);
// So many rows, each the sum of the `values` that `rows` sends there.
at::Tensor summed_by_row(const at::Tensor& rows, const at::Tensor& values, int64_t count);

at::Tensor make_like(const at::Tensor& sparse, const at::Tensor& indices, const at::Tensor& values,
                     bool is_coalesced);

}  // namespace systole::aten::sparse
