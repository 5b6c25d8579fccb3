#include "target/cpu/products.h"

#include <algorithm>
#include <numeric>

#include "target/cpu/copies.h"
#include "target/cpu/kernel_calls.h"
#include "target/cpu/kernels/product.h"

namespace systole::target::cpu {
namespace {

using namespace hlo;

// With fewer multiplications, a call takes longer than the loop that XLA would write.
constexpr int64_t kLeastWork = 4096, kLeastWorkOfMatrix = 256;
// A result that is too small to share among threads is summed in pieces, at least this deep.
constexpr int64_t kSmallResult = 32 << 10, kPieceDepth = 2048, kMostPieces = 16;
// Fewer columns leave most of a vector unused.
constexpr int64_t kLeastColumns = 8;

// The plugin multiplies row-major bfloat16 with Intel's AMX, which pays beyond a few rows.
constexpr int64_t kFewRows = 16;

bool has_matrix_unit() {
#if defined(__x86_64__) && !defined(__clang__)
  return __builtin_cpu_supports("amx-bf16");
#else
  return false;
#endif
}

bool is_narrow_float(DType dtype) { return dtype == bf16 || dtype == f16; }

// An operand of a product, and the roles of its dimensions.
struct Side {
  Strided view;
  Dims batch, lines, depth;

  Matrices matrices() const {
    return {view.offset, view.axes(batch), view.axes(lines), view.axes(depth)};
  }
};

Value call(Products products, const Strided& left, const Strided& right, const Type& result) {
  products.left = left.base.dtype();
  products.right = right.base.dtype();
  Values operands{left.base, right.base};
  if (left.shift.defined() || right.shift.defined()) {
    for (const Value& shift : {left.shift, right.shift})
      operands.push_back(shift.defined() ? shift : scalar(i64, 0));
  }
  if (result.numel() <= kSmallResult) {
    const int64_t depth = size_of(products.parts[0].left.depth);
    products.pieces = std::clamp<int64_t>(depth / kPieceDepth, 1, kMostPieces);
    products.piece_stride = result.numel();
  }
  if (products.pieces == 1)
    return call_kernel(Kernel::product, operands, result, products.numbers());
  const Type all{result.dtype, inserted(result.dims, 0, products.pieces)};
  return sum(call_kernel(Kernel::product, operands, all, products.numbers()), {0});
}

// A convolution along one dimension, for the results that are `first` plus multiples of a step.
struct Phase {
  int64_t first, image_start, first_tap;
  // Their strides count places along the dimension.
  Axis results, image_places, taps, image_taps;
};

// Zeros between the image's elements are never stored. Each result meets only the taps that miss
// them, and these repeat after as many results as the dilation.
std::vector<Phase> phases_of(const Window& window, int64_t dim, int64_t results, int64_t margin) {
  const int64_t gap = window.input_dilations[dim], dilation = window.dilations[dim];
  const int64_t taps = window.sizes[dim], tap_step = gap / std::gcd(gap, dilation);
  std::vector<Phase> phases;
  for (int64_t first = 0; first < std::min(gap, results); ++first) {
    const auto place = [&](int64_t tap) {
      return first * window.strides[dim] + tap * dilation - window.low[dim];
    };
    int64_t tap = 0;
    while (tap < taps && place(tap) % gap != 0) ++tap;
    const int64_t count = divide_up(results - first, gap), used = divide_up(taps - tap, tap_step);
    phases.push_back({.first = first,
                      .image_start = used == 0 ? 0 : place(tap) / gap + margin,
                      .first_tap = used == 0 ? 0 : tap,
                      .results = {count, gap},
                      .image_places = {count, window.strides[dim]},
                      .taps = {used, tap_step},
                      .image_taps = {used, dilation * tap_step / gap}});
  }
  return phases;
}

// The image is [batch, space..., in], the kernel [space..., in, out] and the result
// [batch, space..., out]. A kernel's gradient has the image's channels as its batch, and the
// positions as its taps. It is known by having more taps than places, or groups in the batch.
class Convolver {
 public:
  Convolver(const attr::Convolution& attributes, const Value& x, const Value& kernel,
            const Type& result, StridedRebuilder& pass)
      : window_(attributes.window),
        rank_(x.rank() - 2),
        space_(range(1, rank_ + 1)),
        result_(result),
        groups_(attributes.groups.features * attributes.groups.batch),
        groups_in_batch_(attributes.groups.batch > 1),
        in_(kernel.size(-2)),
        out_(kernel.size(-1) / groups_) {
    window_.sizes = pick(kernel.dims(), range(rank_));
    is_gradient_ =
        attributes.groups.features == 1 && product(window_.input_dilations) == 1 &&
        (groups_in_batch_ || product(window_.sizes) > product(pick(result.dims, space_)));
    by_lanes_ = groups_ > 1 && out_ == 1 && (groups_in_batch_ ? result.dims[0] : in_) == 1;
    const bool multiplies_pairs = x.dtype() == bf16 && !by_lanes_ &&
                                  (is_gradient_ || in_ % 2 == 0) &&
                                  host_tiles().bfloat16_pairs.multiply != nullptr;
    image_ = image_of(x, multiplies_pairs ? bf16 : f32, pass);
    kernel_ = pass.view(kernel);
    if (!suits(kernel_, rank_ + 1) || !kernel_.reshaped(grouped_kernel_dims()))
      kernel_ = Strided::dense(kernel.dtype() == bf16 && !by_lanes_ ? kernel : kernel.to(f32));
    // With the channels innermost, the image's pairs are read where they lie.
    if (multiplies_pairs && !is_gradient_ && result.numel() > result.dims.back() * out_ &&
        kernel_.memory_order(range(rank_ + 1)).back() != rank_)
      kernel_ = Strided::dense(copy_by_kernel(kernel_));
    kernel_ = *kernel_.reshaped(grouped_kernel_dims());
  }

  Value result(StridedRebuilder& pass) const {
    // Stored as [out, space..., batch], a gradient is nearly in PyTorch's order for weights.
    const bool exchanges = is_gradient_ && !by_lanes_;
    const Dims order = exchanges ? around(rank_ + 1, space_, 0) : range(rank_ + 2);
    const Type stored{f32, pick(result_.dims, order)};
    const Dims strides = pick(row_major_strides(stored.dims), inverse_permutation(order));
    Products products{.by_lanes = by_lanes_};
    std::vector<Phase> chosen;
    const std::function<void()> add_all = [&] {
      const int64_t dim = std::ssize(chosen);
      if (dim == rank_) return products.parts.push_back(part(chosen, strides, exchanges));
      for (const Phase& phase : phases_of(window_, dim, result_.dims[dim + 1], margins_[dim])) {
        chosen.push_back(phase);
        add_all();
        chosen.pop_back();
      }
    };
    add_all();
    const Value all = exchanges ? call(products, kernel_, image_, stored)
                                : call(products, image_, kernel_, stored);
    return pass.permuted(all, inverse_permutation(order));
  }

 private:
  // [space..., in, group, out]
  Dims grouped_kernel_dims() const { return join(window_.sizes, {in_, groups_, out_}); }

  // Whether each dimension is one axis, and the lanes can be loaded as they lie.
  bool suits(const Strided& view, int64_t channel) const {
    return std::ranges::all_of(view.dims, [](const Axes& axes) { return axes.size() <= 1; }) &&
           (view.base.dtype() == f32 || (view.base.dtype() == bf16 && !by_lanes_)) &&
           (!by_lanes_ || view.stride(channel) == 1);
  }

  // With zeros around it. If it has to be copied, the channels go last.
  Strided image_of(const Value& x, DType dtype, StridedRebuilder& pass) {
    Dims high;
    for (int64_t i = 0; i < rank_; ++i) {
      const int64_t gap = window_.input_dilations[i];
      const int64_t last = (result_.dims[i + 1] - 1) * window_.strides[i] +
                           (window_.sizes[i] - 1) * window_.dilations[i] - window_.low[i];
      margins_.push_back(std::max<int64_t>(window_.low[i], 0) / gap);
      high.push_back(std::max<int64_t>(last / gap + 1 - x.size(i + 1), 0));
    }
    const int64_t channel = is_gradient_ ? 0 : rank_ + 1;
    Strided view = pass.view(x);
    const bool is_pointwise =
        product(is_gradient_ ? pick(result_.dims, space_) : window_.sizes) == 1;
    const bool is_fast = view.base.dtype() == dtype && (is_pointwise || view.stride(channel) <= 1);
    if (std::ranges::max(join(margins_, high)) == 0 && suits(view, channel) && is_fast) return view;
    view.base = view.base.to(dtype);
    // Pixels a power of two apart would compete for the same places in the cache.
    const int64_t channels = x.size(channel),
                  spare = channels % 128 == 0 && !is_pointwise ? 64 / item_size(dtype) : 0;
    Strided padded =
        Strided::dense(copy_by_kernel(view.transposed(around(rank_ + 1 - channel, space_, channel)),
                                      around(0, margins_, 0), around(0, high, spare)));
    padded.dims.back() = merged({{channels, 1}});
    if (is_gradient_) std::swap(padded.dims.front(), padded.dims.back());
    return padded;
  }

  Product part(const std::vector<Phase>& phases, const Dims& strides, bool exchanges) const {
    const auto scaled = [](const Axis& axis, int64_t by) {
      return Axis{axis.size, axis.stride * by};
    };
    const int64_t batch = result_.dims[0], batch_stride = image_.stride(0);
    const int64_t in_stride = image_.stride(rank_ + 1);
    Matrices image{image_.offset}, kernel{kernel_.offset}, result;
    image.batch = {{groups_, groups_in_batch_ ? batch * batch_stride : in_ * in_stride}};
    kernel.batch = kernel_.axes({rank_ + 1});
    result.batch = {{groups_, out_ * strides.back()}};
    kernel.lines = kernel_.axes({rank_ + 2});
    Axes image_depth, kernel_depth;
    for (int64_t i = 0; i < rank_; ++i) {
      const Phase& phase = phases[i];
      image.offset += phase.image_start * image_.stride(i + 1);
      kernel.offset += phase.first_tap * kernel_.stride(i);
      result.offset += phase.first * strides[i + 1];
      image.lines.push_back(scaled(phase.image_places, image_.stride(i + 1)));
      result.lines.push_back(scaled(phase.results, strides[i + 1]));
      image_depth.push_back(scaled(phase.image_taps, image_.stride(i + 1)));
      kernel_depth.push_back(scaled(phase.taps, kernel_.stride(i)));
    }
    image_depth.push_back({in_, in_stride});
    kernel_depth.push_back({in_, kernel_.stride(rank_)});
    // The sum goes through the kernel in the order of its memory.
    for (int64_t i : kernel_.memory_order(range(rank_ + 1))) {
      image.depth.push_back(image_depth[i]);
      kernel.depth.push_back(kernel_depth[i]);
    }
    if (!exchanges) {
      image.lines.insert(image.lines.begin(), {batch, batch_stride});
      result.lines.insert(result.lines.begin(), {batch, strides[0]});
      return {image, kernel, result};
    }
    image.lines.push_back({batch, batch_stride});
    result.lines = {{out_, strides.back()}};
    return {kernel, image, result};
  }

  Window window_;
  int64_t rank_;
  Dims space_;
  Type result_;
  int64_t groups_;
  bool groups_in_batch_;
  // Of one group.
  int64_t in_, out_;
  bool is_gradient_, by_lanes_;
  // The zeros before the image.
  Dims margins_;
  Strided image_, kernel_;
};

}  // namespace

Value dot_by_kernel(const Contraction& contraction, const Value& a, const Value& b,
                    const Type& result, StridedRebuilder& pass) {
  const DType dtype = a.dtype();
  const bool is_integer = dtype == i8 && result.dtype == i32;
  if (is_integer ? host_tiles().int8_pairs.multiply == nullptr
                 : result.dtype != f32 || (dtype != f32 && !is_narrow_float(dtype)))
    return {};
  const int64_t depth = product(pick(a.dims(), contraction.left));
  const int64_t batch = product(pick(a.dims(), contraction.left_batch));
  const double work = static_cast<double>(result.numel()) * static_cast<double>(depth);
  const bool is_left_to_plugin =
      dtype == bf16 && has_matrix_unit() && a.numel() > kFewRows * depth * batch &&
      is_adjacent(pass.shifted_view(a).all_axes()) && is_adjacent(pass.shifted_view(b).all_axes());
  if (is_left_to_plugin || depth == 1 ||
      work < static_cast<double>(std::max(kLeastWork, batch * kLeastWorkOfMatrix)))
    return {};

  const auto side = [&](const Value& x, const Dims& shared, const Dims& summed) {
    return Side{dtype == f16 ? Strided::dense(x.to(f32)) : pass.shifted_view(x), shared,
                drop(range(x.rank()), join(shared, summed)), summed};
  };
  Side left = side(a, contraction.left_batch, contraction.left);
  Side right = side(b, contraction.right_batch, contraction.right);
  int64_t rows = product(pick(a.dims(), left.lines)), columns = result.numel() / batch / rows;
  Dims order = range(std::ssize(result.dims));
  if (columns < kLeastColumns && rows > columns) {
    const auto first = order.begin() + std::ssize(left.batch);
    std::rotate(first, first + std::ssize(left.lines), order.end());
    std::swap(left, right);
    std::swap(rows, columns);
  }
  right.view = pass.before_conversion(right.view);
  const Dims summed = right.view.memory_order(right.depth);
  left.depth = pick(left.depth, summed);
  right.depth = pick(right.depth, summed);
  const Product whole{
      left.matrices(), right.matrices(), {0, {{batch, rows * columns}}, {{rows, columns}}}};
  return pass.permuted(
      call({.parts = {whole}}, left.view, right.view, {result.dtype, pick(result.dims, order)}),
      inverse_permutation(order));
}

Value convolution_by_kernel(const attr::Convolution& attributes, const Value& x,
                            const Value& kernel, const Type& result, StridedRebuilder& pass) {
  if (result.dtype != f32 || (x.dtype() != f32 && !is_narrow_float(x.dtype()))) return {};
  return Convolver(attributes, x, kernel, result, pass).result(pass);
}

}  // namespace systole::target::cpu
