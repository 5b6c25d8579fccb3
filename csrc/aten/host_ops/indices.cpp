// Ops whose results' sizes depend on data, such as indexing by masks. The host reads the size.
#include "aten/host_ops/indices.h"

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>
#include <torch/library.h>

#include "aten/dispatch/kernel.h"
#include "aten/dispatch/warnings.h"

namespace systole::aten {
namespace {

using Indices = c10::List<std::optional<at::Tensor>>;

bool is_mask(const c10::IValue& index) {
  return index.isTensor() && (index.toTensor().scalar_type() == at::kBool ||
                              index.toTensor().scalar_type() == at::kByte);
}

bool is_given(const c10::IValue& index) { return index.isTensor() && index.toTensor().defined(); }

// Where only shapes are followed, the largest size is the one that understates no memory.
int64_t read_size(const at::Tensor& size, int64_t most) {
  const auto value = size.item<int64_t>();
  return execute::Runtime::get().executor().computes() ? value : most;
}

at::Tensor find_nonzero(const at::Tensor& self) {
  return self.nonzero_static(read_size(self.count_nonzero(), self.numel()));
}

at::Tensor select_masked(const at::Tensor& self, const at::Tensor& mask) {
  TORCH_CHECK(mask.scalar_type() == at::kBool, "masked_select: expected BoolTensor for mask");
  const auto sizes = at::infer_size(self.sizes(), mask.sizes());
  return self.expand(sizes).flatten().index(Indices({mask.expand(sizes).flatten()}));
}

at::Tensor repeat_indices(const at::Tensor& repeats, std::optional<int64_t> size) {
  TORCH_CHECK(repeats.dim() == 1, "repeat_interleave only accept 1D vector as repeat");
  TORCH_CHECK(repeats.scalar_type() == at::kLong || repeats.scalar_type() == at::kInt,
              "repeats has to be Long or Int tensor");
  if (repeats.numel() == 0) return repeats.clone();
  if (!size) {
    const at::Tensor total = repeats.sum(), least = repeats.min();
    TORCH_CHECK(least.item<int64_t>() >= 0, "repeats can not be negative");
    size = total.item<int64_t>();
  }
  return call_op("systole::repeat_interleave", {repeats, *size})[0].toTensor();
}

at::Tensor count_bins(const at::Tensor& self, const std::optional<at::Tensor>& weights,
                      int64_t least_size) {
  TORCH_CHECK_NOT_IMPLEMENTED(at::isIntegralType(self.scalar_type(), false),
                              "\"bincount\" not implemented for '", self.scalar_type(), "'");
  TORCH_CHECK(least_size >= 0, "minlength should be >= 0");
  constexpr const char* kDomain = "bincount only supports 1-d non-negative integral inputs.";
  TORCH_CHECK(self.dim() == 1, kDomain);
  if (self.numel() == 0) return self.new_zeros({least_size}, at::kLong);
  TORCH_CHECK(!weights || !weights->defined() || weights->sizes() == self.sizes(),
              "weights should be 1-d and have the same length as input");
  const auto [least, most] = self.aminmax();
  TORCH_CHECK(least.item<int64_t>() >= 0, kDomain);
  const auto last = most.item<int64_t>();
  TORCH_CHECK(last < INT32_MAX, "bincount: the value ", last, " needs too many bins");
  return call_op("systole::bincount", {self, weights, std::max(last + 1, least_size)})[0]
      .toTensor();
}

at::Tensor padded_to_jagged(const at::Tensor& padded, at::TensorList offsets,
                            std::optional<int64_t> total) {
  TORCH_CHECK(offsets.size() == 1 && offsets[0].dim() == 1 && offsets[0].numel() > 0,
              "_padded_dense_to_jagged_forward(): expected one vector of offsets");
  TORCH_CHECK(padded.dim() >= 2 && padded.size(0) == offsets[0].numel() - 1,
              "_padded_dense_to_jagged_forward(): ", offsets[0].numel(),
              " offsets do not fit a batch of sizes ", padded.sizes());
  if (!total) total = read_size(offsets[0][-1], padded.size(0) * padded.size(1));
  return call_op("systole::padded_to_jagged", {padded, offsets, *total})[0].toTensor();
}

// The values, the inverse and the counts. Those not asked for are empty.
using Unique = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

Unique find_unique(const at::Tensor& self, std::optional<int64_t> dim, bool consecutive,
                   bool with_inverse, bool with_counts) {
  if (dim) {
    const int64_t empty_dims = std::ranges::count(self.sizes(), 0);
    TORCH_CHECK(empty_dims == (self.size(*dim) == 0 ? 1 : 0),
                "unique cannot be applied: a dimension other than the selected one has size 0");
  }
  torch::jit::Stack found =
      call_op("systole::unique", {dim ? self.movedim(*dim, 0) : self.flatten(), consecutive});
  // What nobody holds when the host reads the count is never computed.
  if (!with_inverse) found[1] = self.new_empty({0}, at::kLong);
  if (!with_counts) found[2] = self.new_empty({0}, at::kLong);
  const int64_t size = read_size(found[3].toTensor(), found[0].toTensor().size(0));
  const at::Tensor values = found[0].toTensor().slice(0, 0, size).movedim(0, dim.value_or(0));
  const at::Tensor& inverse = found[1].toTensor();
  return {values.clone(at::MemoryFormat::Contiguous),
          with_inverse && !dim ? inverse.view(self.sizes()) : inverse,
          found[2].toTensor().slice(0, 0, size).clone()};
}

bool are_equal(const at::Tensor& self, const at::Tensor& other) {
  if (self.device() != other.device())
    raise_mixed_devices("aten::equal", self.device(), other.device());
  return self.sizes() == other.sizes() && (self.numel() == 0 || self.eq(other).all().item<bool>());
}

at::Tensor& assign(at::Tensor& out, const at::Tensor& result, at::TensorList inputs) {
  for (const at::Tensor& input : inputs) at::assert_no_overlap(out, input);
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
    return assign(out, find_nonzero(self), {self});
  });
  m.impl("masked_select", select_masked);
  m.impl("masked_select.out",
         [](const at::Tensor& self, const at::Tensor& mask, at::Tensor& out) -> at::Tensor& {
           return assign(out, select_masked(self, mask), {self, mask});
         });
  m.impl("repeat_interleave.Tensor", repeat_indices);
  m.impl("bincount", count_bins);
  m.impl("_padded_dense_to_jagged_forward", padded_to_jagged);
  m.impl("_unique", [](const at::Tensor& self, bool /*sorted*/, bool with_inverse) {
    const Unique found = find_unique(self, {}, false, with_inverse, false);
    return std::tuple(std::get<0>(found), std::get<1>(found));
  });
  m.impl("_unique2",
         [](const at::Tensor& self, bool /*sorted*/, bool with_inverse, bool with_counts) {
           return find_unique(self, {}, false, with_inverse, with_counts);
         });
  m.impl("unique_dim",
         [](const at::Tensor& self, int64_t dim, bool /*sorted*/, bool with_inverse,
            bool with_counts) { return find_unique(self, dim, false, with_inverse, with_counts); });
  m.impl("unique_consecutive", [](const at::Tensor& self, bool with_inverse, bool with_counts,
                                  std::optional<int64_t> dim) {
    return find_unique(self, dim, true, with_inverse, with_counts);
  });
  m.impl("unique_dim_consecutive",
         [](const at::Tensor& self, int64_t dim, bool with_inverse, bool with_counts) {
           return find_unique(self, dim, true, with_inverse, with_counts);
         });
  m.impl("equal", are_equal);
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
    if (index.scalar_type() == at::kByte) {
      warn([] {
        TORCH_WARN(
            "indexing with dtype torch.uint8 is now deprecated. It is read as a mask: use "
            "torch.bool for that, or torch.long for positions.");
      });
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
