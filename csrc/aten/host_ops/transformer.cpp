// The inference fast paths of MultiheadAttention and the Transformer encoder, made of ordinary ops.
#include <ATen/NestedTensorImpl.h>
#include <ATen/ops/_nested_tensor_from_mask_left_aligned.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/stack.h>
#include <torch/library.h>

#include <cmath>

namespace systole::aten {
namespace {

using at::Tensor;

// The mask type of [batch, key]. The others broadcast against the scores as they are.
constexpr int64_t kKeyPadding = 1;

std::tuple<Tensor, Tensor> multi_head_attention(const Tensor& query, const Tensor& key,
                                                const Tensor& value, int64_t width, int64_t heads,
                                                const Tensor& in_weight, const Tensor& in_bias,
                                                const Tensor& out_weight, const Tensor& out_bias,
                                                const std::optional<Tensor>& mask,
                                                bool need_weights, bool average_weights,
                                                std::optional<int64_t> mask_type) {
  TORCH_CHECK(query.dim() == 3 && query.size(2) == width && key.sizes() == query.sizes() &&
                  value.sizes() == query.sizes(),
              "expected query, key and value of one shape [batch, length, ", width, "], but got ",
              query.sizes(), ", ", key.sizes(), " and ", value.sizes());
  TORCH_CHECK(heads > 0 && width % heads == 0, "`embed_dim` must divide evenly by `num_heads`");
  TORCH_CHECK(in_weight.size(0) == 3 * width && in_bias.size(0) == 3 * width,
              "expected `qkv_weight` and `qkv_bias` to have ", 3 * width, " rows");
  const auto projected = [&](const Tensor& x, int64_t part) {
    return at::linear(x, in_weight.narrow(0, part * width, width),
                      in_bias.narrow(0, part * width, width))
        .unflatten(2, {heads, width / heads})
        .transpose(1, 2);
  };
  const Tensor q = projected(query, 0), k = projected(key, 1), v = projected(value, 2);
  // As on other devices, every entry that is not zero masks.
  std::optional<Tensor> visible;
  if (mask && mask->defined()) {
    visible = mask->logical_not();
    if (mask_type == kKeyPadding && mask->dim() == 2) visible = visible->unsqueeze(1).unsqueeze(1);
  }
  Tensor mixed, weights;
  if (need_weights) {
    weights = q.matmul(k.transpose(2, 3)).div(std::sqrt(q.size(3)));
    if (visible) weights = weights.where(*visible, -std::numeric_limits<double>::infinity());
    weights = weights.softmax(3);
    mixed = weights.matmul(v);
    if (average_weights) weights = weights.mean(1);
  } else {
    mixed = at::scaled_dot_product_attention(q, k, v, visible);
  }
  return {at::linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights};
}

// The encoder wraps a padded batch in a nested tensor. Ours keeps the padding between its
// sequences, so that their lengths are data and every batch runs the same programs.
struct PaddedBatch {
  static PaddedBatch of(const Tensor& nested) {
    const at::native::NestedTensorImpl& impl = *at::native::get_nested_tensor_impl(nested);
    const Tensor buffer = impl.get_unsafe_storage_as_tensor();
    const int64_t count = nested.size(0), width = nested.dim() == 3 ? nested.size(2) : 0;
    const int64_t length = count * width > 0 ? buffer.numel() / (count * width) : 0;
    TORCH_CHECK_NOT_IMPLEMENTED(
        buffer.numel() == count * length * width && nested.dim() == 3 &&
            impl.get_storage_offsets().equal(at::arange(count).mul(length * width)),
        "the tpu device has no nested tensors. Pad the batch and pass a padding mask");
    return {buffer.view({count, length, width}), impl.get_nested_sizes().select(1, 0)};
  }

  Tensor nested() const {
    const Tensor widths = at::full_like(lengths, values.size(2));
    return at::detail::make_tensor<at::native::NestedTensorImpl>(
        values.contiguous().view(-1), at::stack({lengths, widths}, 1),
        at::stack({widths, at::full_like(lengths, 1)}, 1),
        at::arange(values.size(0)).mul(values.size(1) * values.size(2)));
  }

  // [batch, length]
  Tensor padding() const {
    return at::arange(values.size(1)).ge(lengths.unsqueeze(1)).to(values.device());
  }

  Tensor values;   // [batch, length, width]
  Tensor lengths;  // On the host.
};

bool is_left_aligned(const Tensor& batch, const Tensor& mask) {
  return at::_nested_tensor_from_mask_left_aligned(at::empty({}).expand(batch.sizes()), mask.cpu());
}

Tensor nested_from_mask(const Tensor& batch, const Tensor& mask, bool check) {
  const Tensor present = mask.cpu();
  // This also checks the shapes.
  const bool aligned = is_left_aligned(batch, present);
  TORCH_CHECK(aligned || !check, "Mask must be left-aligned without gaps");
  const Tensor lengths = present.cumprod(1).sum(1);
  // A NaN in the padding would survive a weight of zero.
  const Tensor padding = PaddedBatch{batch, lengths}.padding().unsqueeze(2);
  return PaddedBatch{batch.masked_fill(padding, 0), lengths}.nested();
}

Tensor to_padded(const Tensor& nested, double fill, at::OptionalIntArrayRef sizes) {
  const PaddedBatch batch = PaddedBatch::of(nested);
  const Tensor values = batch.values.masked_fill(batch.padding().unsqueeze(2), fill);
  const int64_t longest = batch.lengths.numel() > 0 ? batch.lengths.max().item<int64_t>() : 0;
  if (!sizes) return values.narrow(1, 0, longest).contiguous();
  const at::IntArrayRef to = *sizes;
  TORCH_CHECK(
      to.size() == 3 && to[0] >= values.size(0) && to[1] >= longest && to[2] >= values.size(2),
      "output_size ", to, " is too small for the nested tensor");
  return at::constant_pad_nd(
      values, {0, to[2] - values.size(2), 0, to[1] - values.size(1), 0, to[0] - values.size(0)},
      fill);
}

Tensor encoder_layer(const Tensor& source, int64_t width, int64_t heads, const Tensor& in_weight,
                     const Tensor& in_bias, const Tensor& out_weight, const Tensor& out_bias,
                     bool use_gelu, bool norm_first, double eps, const Tensor& norm1_weight,
                     const Tensor& norm1_bias, const Tensor& norm2_weight, const Tensor& norm2_bias,
                     const Tensor& up_weight, const Tensor& up_bias, const Tensor& down_weight,
                     const Tensor& down_bias, const std::optional<Tensor>& mask,
                     std::optional<int64_t> mask_type) {
  const auto residual = [&](const Tensor& x, const Tensor& weight, const Tensor& bias,
                            const auto& block) {
    const auto norm = [&](const Tensor& y) {
      return at::layer_norm(y, {width}, weight, bias, eps);
    };
    return norm_first ? x.add(block(norm(x))) : norm(x.add(block(x)));
  };
  const auto layer = [&](const Tensor& input, const std::optional<Tensor>& masked,
                         std::optional<int64_t> type) {
    const Tensor attended = residual(input, norm1_weight, norm1_bias, [&](const Tensor& x) {
      return std::get<0>(multi_head_attention(x, x, x, width, heads, in_weight, in_bias, out_weight,
                                              out_bias, masked, false, false, type));
    });
    return residual(attended, norm2_weight, norm2_bias, [&](const Tensor& x) {
      const Tensor hidden = at::linear(x, up_weight, up_bias);
      return at::linear(use_gelu ? at::gelu(hidden) : hidden.relu(), down_weight, down_bias);
    });
  };
  if (!source.is_nested()) return layer(source, mask, mask_type);
  const PaddedBatch batch = PaddedBatch::of(source);
  return PaddedBatch{layer(batch.values, batch.padding(), kKeyPadding), batch.lengths}.nested();
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_native_multi_head_attention", multi_head_attention);
  m.impl("_transformer_encoder_layer_fwd", encoder_layer);
  m.impl("_nested_tensor_from_mask_left_aligned", is_left_aligned);
  m.impl("_nested_tensor_from_mask", nested_from_mask);
}

TORCH_LIBRARY_IMPL(aten, NestedTensorPrivateUse1, m) {
  m.impl("_transformer_encoder_layer_fwd", encoder_layer);
  m.impl("to_padded_tensor", to_padded);
}

}  // namespace
}  // namespace systole::aten
