// Copies to, from and on the device.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include <cstring>

#include "aten/device/op_scope.h"
#include "aten/device/pinned.h"
#include "aten/device/running_state.h"
#include "aten/device/storage.h"
#include "aten/dispatch/fallback.h"

namespace systole::aten {
namespace {

// Up to this size it is cheaper to fetch a whole storage than to compile a program for a part.
constexpr int64_t kSmallStorageBytes = 256 << 10;

// Whether two dense tensors hold equal values exactly when they hold equal bytes.
bool same_bytes(const at::Tensor& a, const at::Tensor& b) {
  return a.scalar_type() == b.scalar_type() && a.is_conj() == b.is_conj() &&
         a.is_neg() == b.is_neg() && a.sizes() == b.sizes() &&
         (a.strides() == b.strides() || (a.is_contiguous() && b.is_contiguous()));
}

at::Tensor with_bits_of(const at::Tensor& like, at::Tensor tensor) {
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// A tensor of the same sizes on a storage of its own.
at::Tensor dense_like(const at::Tensor& tensor, c10::Device device) {
  return at::empty(tensor.sizes(), tensor.options().device(device));
}

void copy_on_device(const at::Tensor& to, const at::Tensor& from) {
  if (to.scalar_type() != from.scalar_type() &&
      !(compute_dtype(to.scalar_type()) && compute_dtype(from.scalar_type()))) {
    const at::Tensor on_host = from.cpu();
    const observe::Time start = observe::now();
    const at::Tensor converted = on_host.to(to.scalar_type());
    report_fallback("aten::copy_",
                    concat("XLA cannot convert ", from.scalar_type(), " to ", to.scalar_type()));
    to.copy_(converted);
    notify(&observe::Listener::ran_on_cpu, "aten::copy_", observe::seconds_since(start));
    return;
  }
  if (from.is_complex() && !to.is_complex() && to.scalar_type() != at::kBool) {
    TORCH_WARN_ONCE("Casting complex values to real discards the imaginary part");
  }
  Recording recording(owner_of(to));
  const Place source(from), destination(to);
  if (source.whole && destination.whole && same_bytes(to, from)) {
    recover_running_state(recording, source.allocation);
    if (destination.allocation.is_running_state)
      keep_running_state(recording, destination.allocation);
    // Arrays never change, so two storages can share one.
    destination.allocation.array = source.allocation.array;
    destination.allocation.untyped = source.allocation.untyped;
  } else {
    write(recording, to,
          cast(recording, read(recording, from), from, storage_dtype(to.scalar_type())));
  }
}

// Where a float64 is a pair of float32s, a larger number would turn infinite.
void check_range_of_doubles(const at::Tensor& host, const execute::Executor& executor) {
  if (c10::toRealValueType(host.scalar_type()) != at::kDouble ||
      settings().lowered_for().facts.has_ieee_float64 || !executor.computes())
    return;
  const std::span numbers(static_cast<const double*>(host.const_data_ptr()),
                          host.nbytes() / sizeof(double));
  const auto large = std::ranges::find_if(numbers, [](double number) {
    return std::isfinite(number) && std::abs(number) > std::numeric_limits<float>::max();
  });
  TORCH_CHECK(large == numbers.end(), "value ", *large,
              " cannot be moved to a TPU without overflow: its float64 has the range of float32. "
              "Scale or clamp the tensor, or keep it on the CPU");
}

void upload(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const Place place(to);
  if (!place.whole || from.numel() < to.numel()) {
    to.copy_(at::empty(from.sizes(), to.options()).copy_(from, non_blocking));
    return;
  }
  finish_copies_of(from, /*will_write=*/false);
  const at::Tensor host = from.is_cpu() && !from._is_zerotensor() && same_bytes(to, from)
                              ? from
                              : with_bits_of(to, at::empty_strided(to.sizes(), to.strides(),
                                                                   to.options().device(at::kCPU)))
                                    .copy_(from);
  const execute::Executor& executor = place.allocation.device->executor();
  check_range_of_doubles(host, executor);
  const auto* bytes = static_cast<const std::byte*>(host.const_data_ptr());
  Allocation& allocation = place.allocation;
  // Bytes that fill a bare storage, as in torch.load, have no type until a tensor uses them.
  const bool untyped = !allocation.likely_dtype && to.scalar_type() == at::kByte && to.dim() == 1;
  const int64_t needed = executor.keeps_upload({u8, {allocation.bytes}}) ? allocation.bytes : 1;
  std::vector<std::byte> kept(bytes, untyped ? bytes + needed : bytes);
  trace::ArrayPtr array =
      untyped ? nullptr
              : allocation.device->upload(std::make_shared<Type>(memory_type(to)), bytes,
                                          non_blocking ? pinned_block(bytes) : nullptr);
  const DeviceLock lock(*allocation.device);
  allocation.array.swap(array);
  allocation.untyped.swap(kept);
}

execute::HostMemory memory_of(const at::Tensor& host) {
  return {host.mutable_data_ptr(), std::make_shared<c10::Storage>(host.storage())};
}

// As on CUDA, only a copy to pinned memory can return before it has ended. Returns false if this
// one cannot.
bool start_download(const at::Tensor& to, const at::Tensor& from) {
  const bool converts = compute_dtype(to.scalar_type()) && compute_dtype(from.scalar_type());
  const auto block = to.is_cpu() ? pinned_block(to.const_data_ptr()) : nullptr;
  if (!block || !to.is_non_overlapping_and_dense() || trace::context.capture != nullptr ||
      settings().mode == trace::Mode::debug ||
      (to.scalar_type() != from.scalar_type() && !converts))
    return false;
  const at::Tensor source =
      Place(from).whole && same_bytes(to, from)
          ? from
          : with_bits_of(
                to, at::empty_strided(to.sizes(), to.strides(), to.options().device(from.device())))
                .copy_(from);
  execute::Device& device = owner_of(from);
  const trace::ArrayPtr array = [&] {
    Recording recording(device);
    return array_of(recording, source);
  }();
  // That of a storage which has shrunk is longer.
  if (array->type->bytes() != static_cast<int64_t>(to.nbytes())) return false;
  device.start_download(array, {to.mutable_data_ptr(), block});
  return true;
}

void download(const at::Tensor& to, const at::Tensor& from) {
  execute::Device& device = owner_of(from);
  const Place place(from);
  const int64_t bytes = place.allocation.bytes;
  if (bytes > std::max<int64_t>(kSmallStorageBytes, 2 * static_cast<int64_t>(from.nbytes()))) {
    const at::Tensor part = dense_like(from, from.device());
    copy_on_device(part, from);
    return download(to, part);
  }

  const at::TensorOptions host_bytes = at::TensorOptions(at::kCPU).dtype(at::kByte);
  trace::ArrayPtr array;
  at::Tensor staging;
  {
    const DeviceLock lock(device);
    recover_running_state(lock, place.allocation);
    array = place.allocation.array;
    if (!array) staging = at::empty({bytes}, host_bytes).zero_();
    if (const auto& untyped = place.allocation.untyped; !untyped.empty())
      std::memcpy(staging.mutable_data_ptr(), untyped.data(), untyped.size());
  }
  if (array) {
    if (to.is_cpu() && place.whole && array->type->bytes() == bytes && same_bytes(to, from)) {
      return device.download(array, memory_of(to));
    }
    staging = at::empty({array->type->bytes()}, host_bytes);
    device.download(array, memory_of(staging), view_span_of(from, place, *array->type));
  }
  const at::Tensor view =
      staging.narrow(0, 0, bytes - bytes % from.element_size()).view(from.scalar_type());
  to.copy_(with_bits_of(from, view.as_strided(from.sizes(), from.strides(), place.offset)));
}

void copy_between_devices(const at::Tensor& to, const at::Tensor& from) {
  const at::Tensor here = dense_like(from, from.device()), there = dense_like(from, to.device());
  copy_on_device(here, from);
  Allocation &source = Place(here).allocation, &destination = Place(there).allocation;
  // No other thread knows these two.
  destination.untyped = source.untyped;
  destination.array =
      source.array ? source.device->copy_to(source.array, *destination.device) : nullptr;
  to.copy_(there);
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.is_same(from)) return to;
  TORCH_CHECK(!to._is_zerotensor(), "ZeroTensors are immutable. Materialize it with clone()");
  if (from._is_zerotensor()) return to.zero_();
  if (to.sizes() != from.sizes()) {
    const auto shape = at::infer_size_dimvector(to.sizes(), from.sizes());
    TORCH_CHECK(to.sizes() == c10::IntArrayRef(shape), "output with shape ", to.sizes(),
                " doesn't match the broadcast shape ", c10::IntArrayRef(shape));
  }
  if (to.numel() == 0) return to;
  at::assert_no_internal_overlap(to);
  at::assert_no_partial_overlap(to, from);
  const OpScope scope;
  execute::Device& device = owner_of(on_tpu(to) ? to : from);
  with_torch_errors([&] {
    if (!on_tpu(from)) return upload(to, from, non_blocking);
    if (!on_tpu(to)) {
      finish_copies_of(to, /*will_write=*/true);
      if (!non_blocking || !start_download(to, from)) download(to, from);
      return;
    }
    if (to.device() != from.device()) return copy_between_devices(to, from);
    copy_on_device(to, to.sizes() == from.sizes() ? from : from.expand(to.sizes()));
  });
  if (on_tpu(to)) scope.finish(device);
  return to;
}

c10::Scalar item(const at::Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "_local_scalar_dense: Empty tensor not supported");
  const at::Tensor first = self.numel() == 1 ? self : self.as_strided({}, {});
  const at::Tensor host = dense_like(first, at::kCPU);
  with_torch_errors([&] { download(host, first); });
  return host.item();
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("copy_", copy);
  m.impl("_local_scalar_dense", item);
  m.impl("_copy_from",
         [](const at::Tensor& from, const at::Tensor& to, bool non_blocking) -> at::Tensor {
           return to.copy_(from, non_blocking);
         });
  // A clone is already lazy here, and PyTorch's own would miss our writes.
  m.impl("_lazy_clone", [](const at::Tensor& self) { return self.clone(); });
}

}  // namespace
}  // namespace systole::aten
