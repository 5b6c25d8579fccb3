// Indexing by masks, whose results' sizes depend on data. The host reads the count.
#include "aten/indices.h"

#include <ATen/ExpandUtils.h>
#include <ATen/native/Resize.h>
#include <torch/library.h>

#include "aten/common.h"

namespace systole::aten {
namespace {

using Indices = c10::List<std::optional<at::Tensor>>;

bool is_mask(const c10::IValue& index) {
  return index.isTensor() && (index.toTensor().scalar_type() == at::kBool ||
                              index.toTensor().scalar_type() == at::kByte);
}

bool is_given(const c10::IValue& index) { return index.isTensor() && index.toTensor().defined(); }

at::Tensor find_nonzero(const at::Tensor& self) {
  return self.nonzero_static(self.count_nonzero().item<int64_t>());
}

at::Tensor select_masked(const at::Tensor& self, const at::Tensor& mask) {
  TORCH_CHECK(mask.scalar_type() == at::kBool, "masked_select: expected BoolTensor for mask");
  const auto sizes = at::infer_size(self.sizes(), mask.sizes());
  return self.expand(sizes).flatten().index(Indices({mask.expand(sizes).flatten()}));
}

at::Tensor& assign(at::Tensor& out, const at::Tensor& result) {
  TORCH_CHECK(out.scalar_type() == result.scalar_type(), "Expected out tensor to have dtype ",
              result.scalar_type(), ", but got ", out.scalar_type());
  TORCH_CHECK(out.device() == result.device(), "Expected out tensor to be on ", result.device(),
              ", but got ", out.device());
  at::native::resize_output(out, result.sizes());
  return out.copy_(result);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("nonzero", find_nonzero);
  m.impl("nonzero.out", [](const at::Tensor& self, at::Tensor& out) -> at::Tensor& {
    return assign(out, find_nonzero(self));
  });
  m.impl("masked_select", select_masked);
  m.impl("masked_select.out",
         [](const at::Tensor& self, const at::Tensor& mask, at::Tensor& out) -> at::Tensor& {
           return assign(out, select_masked(self, mask));
         });
}

}  // namespace

void prepare_indices(std::span<c10::IValue> arguments, size_t position) {
  const at::Tensor& self = arguments[0].toTensor();
  const c10::ArrayRef<c10::IValue> indices = arguments[position].toListRef();
  const auto is_ready = [](const c10::IValue& index) {
    return !is_given(index) || (!is_mask(index) && !index.toTensor().is_cpu());
  };
  if (!on_tpu(self) || std::ranges::all_of(indices, is_ready)) return;

  const bool puts_one_value = position + 1 < arguments.size() &&
                              arguments[position + 1].isTensor() &&
                              arguments[position + 1].toTensor().dim() == 0;
  const bool keep_mask = puts_one_value && std::ranges::count_if(indices, is_given) == 1;
  Indices prepared;
  for (const c10::IValue& entry : indices) {
    if (!is_given(entry)) {
      prepared.push_back(std::nullopt);
      continue;
    }
    const at::Tensor& index = entry.toTensor();
    const auto moved = [&](const at::Tensor& tensor) {
      return tensor.is_cpu() ? tensor.to(self.device()) : tensor;
    };
    if (!is_mask(entry)) {
      prepared.push_back(moved(index));
      continue;
    }
    const size_t dim = prepared.size();
    TORCH_CHECK_INDEX(dim + index.dim() <= self.sizes().size() &&
                          self.sizes().slice(dim, index.dim()) == index.sizes(),
                      "The shape of the mask ", index.sizes(),
                      " does not match the shape of the indexed tensor ", self.sizes(),
                      " at index ", dim);
    if (keep_mask) {
      prepared.push_back(moved(index).to(at::kBool));
    } else {
      for (const at::Tensor& coordinates : moved(index.nonzero()).unbind(1))
        prepared.push_back(coordinates);
    }
  }
  arguments[position] = prepared;
}

}  // namespace systole::aten
