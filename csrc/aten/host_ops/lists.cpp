// Joins lists whose length keeps changing, with programs that do not depend on that length.
//
// A program has a parameter for each tensor that it takes, so each length would be a compile. Such
// a list is instead written into a buffer a few parts at a time, each piece by a launch of its own.
// What follows takes the start of the buffer, which is one array whose size can be bounded.
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <bit>

#include "aten/device/op_scope.h"
#include "aten/dispatch/kernel.h"
#include "lowering/core/forms.h"
#include "lowering/index/shape.h"

namespace systole::aten {
namespace {

using Parts = std::vector<at::Tensor>;

// There are too few shorter lengths to matter.
constexpr size_t kLeastVaryingLength = 5;
// A longer list of unequal parts has too many sizes to bound each.
constexpr size_t kMostBoundedParts = 64;
constexpr int64_t kPartsPerPiece = 8;
// All small results share one size of buffer. A large one would take too much memory beside it.
constexpr int64_t kLeastBufferBytes = 256 << 10, kMostResultBytes = 256 << 20;

bool may_cut() {
  return !trace::context.inside_op && trace::context.capture == nullptr &&
         settings().mode == trace::Mode::fused && settings().tape.dynamic_shapes;
}

// The parts that have elements. None if the list is irregular in any way, since the lowering has
// the rules for dtypes and strides, and leads to PyTorch's errors.
Parts plain_parts(c10::ArrayRef<c10::IValue> list, int64_t dim) {
  const at::Tensor& first = list[0].toTensor();
  if (!on_tpu(first) || !compute_dtype(first.scalar_type()) || dim < 0 || dim >= first.dim() ||
      first.suggest_memory_format() != at::MemoryFormat::Contiguous)
    return {};
  const Dims shape = with(first.sizes().vec(), dim, 0);
  Parts parts;
  int64_t bytes = 0;
  for (const c10::IValue& entry : list) {
    const at::Tensor& part = entry.toTensor();
    if (part.device() != first.device() || part.scalar_type() != first.scalar_type() ||
        part.dim() != first.dim() || with(part.sizes().vec(), dim, 0) != shape)
      return {};
    bytes += static_cast<int64_t>(part.nbytes());
    if (part.numel() > 0) parts.push_back(part);
  }
  return bytes <= kMostResultBytes ? parts : Parts();
}

// Equal for lists that one program can serve.
int64_t outline_of(const Parts& parts, int64_t dim) {
  Dims sizes;
  for (const at::Tensor& part : parts) sizes.push_back(part.size(dim));
  const bool is_even = std::ranges::count(sizes, sizes[0]) + 1 >= std::ssize(sizes);
  return is_even || sizes.size() <= kMostBoundedParts ? std::ssize(sizes)
                                                      : static_cast<int64_t>(KeyHash()(sizes));
}

bool keeps_changing(const Parts& parts, int64_t dim) {
  const at::Tensor& part = parts[0];
  const int64_t width = dim + 1 < part.dim() ? part.size(-1) : 0;
  const uint64_t kind = KeyHash()(OpKey::of(part.scalar_type(), part.dim(), dim, width).view());
  const DeviceLock lock(owner_of(part));
  return !lock.recorder().tape().rendezvous() &&
         lock.recorder().bounder().observe_list(kind, outline_of(parts, dim));
}

// Whether the parts from `first` on make a whole piece. Unequal ones would need a program for each
// combination of their shapes.
bool is_piece(const Parts& parts, int64_t first) {
  if (first < 0 || first + kPartsPerPiece > std::ssize(parts)) return false;
  return std::all_of(
      parts.begin() + first, parts.begin() + first + kPartsPerPiece, [&](const at::Tensor& part) {
        return part.sizes() == parts[first].sizes() && part.strides() == parts[first].strides();
      });
}

at::Tensor join_in_pieces(const Parts& parts, int64_t dim) {
  execute::Device& device = owner_of(parts[0]);
  const auto cut = [&] { with_torch_errors([&] { device.flush(trace::Cut::list); }); };
  Dims starts{0};
  for (const at::Tensor& part : parts) starts.push_back(starts.back() + part.size(dim));
  const int64_t total = starts.back(), count = std::ssize(parts);
  const int64_t row_bytes = static_cast<int64_t>(parts[0].nbytes()) / parts[0].size(dim);
  // With a row to spare, the result is always a part of the buffer, and is read in the same way.
  const auto rows = static_cast<int64_t>(
      std::bit_ceil(static_cast<uint64_t>(std::max(total + 1, kLeastBufferBytes / row_bytes))));
  cut();
  const at::Tensor buffer = at::zeros(with(parts[0].sizes().vec(), dim, rows), parts[0].options());
  cut();
  for (int64_t next = 0; next < count;) {
    // The last piece may write some parts again.
    const int64_t whole = std::min(next, count - kPartsPerPiece);
    const bool is_whole = is_piece(parts, whole);
    const int64_t first = is_whole ? whole : next;
    next = first + (is_whole ? kPartsPerPiece : 1);
    call_op("systole::place_",
            {buffer, Parts(parts.begin() + first, parts.begin() + next), dim, starts[first]});
    cut();
  }
  return buffer.narrow(dim, 0, total).clone(at::MemoryFormat::Contiguous);
}

// A target may write to a part of an array only by widening all of it, unless it holds integers.
at::Tensor join_as_stored(Parts parts, int64_t dim) {
  const at::ScalarType type = parts[0].scalar_type();
  const DType own = storage_dtype(type);
  if (settings().lowered_for().forms->dtype_for_partial_write(own, kLeastBufferBytes) == own)
    return join_in_pieces(parts, dim);
  for (at::Tensor& part : parts) part = part.view(item_size(own) == 1 ? at::kByte : at::kUInt16);
  return join_in_pieces(parts, dim).view(type).clone();
}

class Cat final : public c10::OperatorKernel {
 public:
  explicit Cat(const c10::FunctionSchema& schema) : whole_(schema, lowering::cat_lowering()) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    const c10::ArrayRef<c10::IValue> list = stack->end()[-2].toListRef();
    if (list.size() < kLeastVaryingLength || !may_cut()) return whole_(op, keys, stack);
    const int64_t given = stack->back().toInt();
    const int64_t dim = given < 0 ? given + list[0].toTensor().dim() : given;
    const Parts parts = plain_parts(list, dim);
    if (parts.empty() || !keeps_changing(parts, dim)) return whole_(op, keys, stack);
    at::Tensor result = join_as_stored(parts, dim);
    torch::jit::drop(*stack, 2);
    stack->emplace_back(std::move(result));
  }

 private:
  Kernel whole_;
};

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  const auto schema_of = [](const char* overload) -> const c10::FunctionSchema& {
    return c10::Dispatcher::singleton().findSchemaOrThrow("aten::cat", overload).schema();
  };
  using torch::CppFunction;
  m.impl("cat", CppFunction::makeFromBoxedFunctor(std::make_unique<Cat>(schema_of(""))));
  m.impl("cat.out", CppFunction::makeFromBoxedFunctor(
                        std::make_unique<Kernel>(schema_of("out"), lowering::cat_lowering())));
}

}  // namespace
}  // namespace systole::aten
