#include "aten/device/storage.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>

#include "aten/device/running_state.h"
#include "lowering/core/forms.h"
#include "lowering/core/view.h"

namespace systole::aten {
namespace {

using trace::Slot;
using Built = hlo::FragmentBuilder::Built;

// The fragments that are no op of PyTorch's.
enum class Step : uint8_t { read, write, zeros, cast, conjugate, negate, grow, bits };

const trace::Op& op_of(Step step) {
  static const auto& ops = *new std::array{trace::Op("view"),          trace::Op("write to a view"),
                                           trace::Op("empty"),         trace::Op("aten::copy_"),
                                           trace::Op("aten::conj"),    trace::Op("aten::neg"),
                                           trace::Op("aten::resize_"), trace::Op("view as bits")};
  return ops[static_cast<size_t>(step)];
}

struct View {
  lowering::View forms;
  std::shared_ptr<const trace::ViewShape> shape;
};

const Memos::Kind<View> kViews(32 << 20, [](const View& /*small*/) { return int64_t{0}; });
const Memos::Kind<Built> kSteps(48 << 20,
                                [](const Built& built) { return built.fragment->host_bytes(); });

Type logical_type(const at::Tensor& tensor) {
  return {storage_dtype(tensor.scalar_type()), tensor.sizes().vec()};
}

// Records `formula` of one array. `detail` holds all else that the formula depends on.
template <class Formula>
Slot transform(Recording& recording, Step step, Slot input, const Type& type, int64_t detail,
               const Formula& formula) {
  const auto built = memos().get(kSteps, OpKey::of(type, detail, step), [&] {
    hlo::FragmentBuilder builder;
    return std::make_shared<Built>(builder.finish({formula(builder.array(type))}));
  });
  return recording.record(op_of(step), built->fragment, std::span(&input, built->arrays.size()));
}

// Applies the tensor's lazy conjugation and negation, each of which is its own inverse.
Slot resolve_bits(Recording& recording, const at::Tensor& tensor, Slot value) {
  if (!tensor.is_conj() && !tensor.is_neg()) return value;
  const Type type = logical_type(tensor);
  if (tensor.scalar_type() == c10::ScalarType::ComplexHalf) {
    // It is stored as 32 bits, with the imaginary part above the real one.
    const uint32_t signs = (tensor.is_conj() ? 0x80000000 : 0) ^ (tensor.is_neg() ? 0x80008000 : 0);
    return transform(recording, Step::negate, value, type, signs,
                     [&](const hlo::Value& x) { return x ^ signs; });
  }
  if (tensor.is_conj()) value = transform(recording, Step::conjugate, value, type, 0, hlo::conj);
  return tensor.is_neg() ? transform(recording, Step::negate, value, type, 0, std::negate<>())
                         : value;
}

// Gives the allocation an array if it has none, in the type that its first use suggests.
const trace::ArrayPtr& typed_array(Recording& recording, const Place& place,
                                   const at::Tensor& tensor) {
  Allocation& allocation = place.allocation;
  if (allocation.is_running_state) recover_running_state(recording, allocation);
  if (allocation.array) return allocation.array;
  const DType dtype = storage_dtype(tensor.scalar_type());
  Type type{u8, {allocation.bytes}};
  if (place.whole) {
    type = memory_type(tensor);
  } else if (allocation.likely_dtype == dtype) {
    type = {dtype, allocation.likely_dims};
  } else if (allocation.bytes % item_size(dtype) == 0 && dtype != pred) {
    type = {dtype, {allocation.bytes / item_size(dtype)}};
  }
  if (allocation.untyped.empty()) {
    allocation.array =
        recording.tape().array(transform(recording, Step::zeros, 0, type, 0, hlo::zeros_like));
  } else {
    allocation.array =
        recording.queue_upload(std::make_shared<Type>(type), std::exchange(allocation.untyped, {}));
  }
  return allocation.array;
}

bool is_plain(const at::Tensor& tensor, const Place& place, const Type& stored) {
  return place.whole && tensor.is_contiguous() && tensor.sizes() == c10::IntArrayRef(stored.dims) &&
         stored.dtype == storage_dtype(tensor.scalar_type());
}

// Records a read or a write through the tensor's strides. `value` is what a write stores.
Slot through_view(Recording& recording, Step step, const at::Tensor& tensor, const Place& place,
                  const Type& stored, Slot value) {
  const size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                         tensor.itemsize(), place.offset);
  TORCH_CHECK(needed <= static_cast<size_t>(place.allocation.bytes), "a tensor of sizes ",
              tensor.sizes(), " needs a storage of ", needed, " bytes, but its storage has ",
              place.allocation.bytes);
  const DType own = storage_dtype(tensor.scalar_type());
  const DType dtype =
      step == Step::write && !place.whole
          ? settings().lowered_for().forms->dtype_for_partial_write(own, place.allocation.bytes)
          : own;
  if (dtype != own) {
    value = transform(recording, Step::bits, value, logical_type(tensor), 0,
                      [&](const hlo::Value& x) { return hlo::bitcast(x, dtype); });
  }
  auto key = OpKey::of(stored, dtype, tensor.dim(), tensor.sizes(), tensor.strides());
  const auto view = memos().get(kViews, key, [&] {
    return std::make_shared<View>(
        lowering::View(stored, dtype, tensor.sizes().vec(), tensor.strides().vec()),
        view_span_of(tensor, place, stored).shape);
  });
  // Kept for its capacity.
  thread_local std::vector<int32_t> words;
  words.clear();
  const size_t form = view->forms.locate(place.offset, words);
  key.add(form, step);
  const auto built = memos().get(kSteps, key, [&] {
    return std::make_shared<Built>(step == Step::read ? view->forms.reader(form)
                                                      : view->forms.writer(form));
  });
  c10::SmallVector<Slot, 2> operands;
  for (int used : built->arrays)
    operands.push_back(used == 0 ? recording.tape().use(place.allocation.array) : value);
  // A view as large as the storage has no use for its offset.
  words.resize(built->fragment->word_count);
  const Slot result = recording.record(op_of(step), built->fragment, operands, words);
  if (operands.size() == (step == Step::write ? 2 : 1))
    recording.tape().set_view({view->shape, place.offset, step == Step::write});
  return result;
}

const void* address_of(const at::Tensor& tensor) {
  const void* address = tensor.unsafeGetTensorImpl()->unsafe_storage().data();
  TORCH_CHECK(address != nullptr, "a tensor of sizes ", tensor.sizes(),
              " has a storage of 0 bytes: it was resized or freed");
  return address;
}

trace::ArrayPtr spent_array(hlo::TypePtr type, const std::string& name) {
  const Error error(ErrorKind::runtime, concat("this needs a tensor that was donated to ", name,
                                               ". Use the op's result, or pass it a clone()"));
  auto array = std::make_shared<trace::Array>(std::move(type));
  array->errors = trace::failed_with(std::make_shared<trace::Failure>(error));
  return array;
}

}  // namespace

Place::Place(const at::Tensor& tensor)
    : allocation(Allocation::containing(address_of(tensor))), offset(tensor.storage_offset()) {
  const auto item = static_cast<int64_t>(tensor.itemsize());
  if (const int64_t bytes = Allocation::offset_of(address_of(tensor)); bytes != 0) {
    TORCH_CHECK(bytes % item == 0, "a slice of a tpu storage must be aligned to its dtype");
    offset += bytes / item;
  }
  whole = offset == 0 && tensor.numel() * item == allocation.bytes &&
          tensor.is_non_overlapping_and_dense();
}

Type memory_type(const at::Tensor& tensor) {
  Type type = logical_type(tensor);
  if (tensor.is_contiguous()) return type;
  Dims order = range(tensor.dim());
  std::ranges::stable_sort(
      order, [&](int64_t a, int64_t b) { return tensor.stride(a) > tensor.stride(b); });
  return {type.dtype, pick(type.dims, order)};
}

const trace::ArrayPtr& array_of(Recording& recording, const at::Tensor& tensor) {
  return typed_array(recording, Place(tensor), tensor);
}

trace::ViewSpan view_span_of(const at::Tensor& tensor, const Place& place, const Type& stored) {
  return {std::make_shared<trace::ViewShape>(tensor.sizes().vec(), tensor.strides().vec(),
                                             tensor.element_size(), stored.bytes()),
          place.offset};
}

Slot read(Recording& recording, const at::Tensor& tensor) {
  const Place place(tensor);
  const trace::ArrayPtr& array = typed_array(recording, place, tensor);
  return resolve_bits(recording, tensor,
                      is_plain(tensor, place, *array->type)
                          ? recording.tape().use(array)
                          : through_view(recording, Step::read, tensor, place, *array->type, 0));
}

void write(Recording& recording, const at::Tensor& tensor, Slot value) {
  const Place place(tensor);
  Allocation& allocation = place.allocation;
  value = resolve_bits(recording, tensor, value);
  // A storage keeps its shape where it can, so that its buffer can be reused.
  const Type* stored = allocation.array ? allocation.array->type.get() : nullptr;
  const bool keeps_type = stored != nullptr &&
                          stored->dtype == storage_dtype(tensor.scalar_type()) &&
                          stored->bytes() == allocation.bytes;
  if (!place.whole || keeps_type) {
    const Type& type = *typed_array(recording, place, tensor)->type;
    if (!is_plain(tensor, place, type))
      value = through_view(recording, Step::write, tensor, place, type, value);
    recording.tape().overwrite(*allocation.array, value);
  } else if (!tensor.is_contiguous()) {
    value = through_view(recording, Step::write, tensor, place, memory_type(tensor), value);
  }
  if (allocation.is_running_state) keep_running_state(recording, allocation);
  allocation.array = recording.tape().array(value);
  allocation.untyped = std::vector<std::byte>();
}

Slot cast(Recording& recording, Slot value, const at::Tensor& from, DType dtype) {
  if (storage_dtype(from.scalar_type()) == dtype) return value;
  return transform(recording, Step::cast, value, logical_type(from), static_cast<int64_t>(dtype),
                   [&](const hlo::Value& x) { return x.to(dtype); });
}

void run_donating(const std::string& name, const std::vector<at::Tensor>& donated,
                  const std::function<std::vector<at::Tensor>()>& op) {
  // Strict must not cut until the tensors have let go of their arrays.
  const OpScope scope;
  // The caller holds them too, so none is freed under the lock.
  std::vector<at::Tensor> results = op();
  if (results.empty()) return;
  execute::Device& device = owner_of(results[0]);
  std::erase_if(results, [](const at::Tensor& successor) { return successor.numel() == 0; });
  for (const at::Tensor& tensor : donated) {
    if (!on_tpu(tensor) || tensor.numel() == 0) continue;
    const Recording recording(device);
    const Place place(tensor);
    trace::ArrayPtr& array = place.allocation.array;
    if (!place.whole || !array) continue;
    const auto successor = std::ranges::find_if(results, [&](const at::Tensor& result) {
      return *Place(result).allocation.array->type == *array->type;
    });
    if (successor != results.end()) {
      const trace::ArrayPtr& result = Place(*successor).allocation.array;
      // The op is no longer on the tape if that was cut meanwhile.
      if (result->tape == array->tape) recording.tape().overwrite(*array, result->slot);
      results.erase(successor);
    }
    array = spent_array(array->type, name);
  }
  scope.finish(device);
}

void mark_dynamic(const at::Tensor& tensor, int64_t dim, int64_t bound) {
  TORCH_CHECK_VALUE(tensor.layout() == at::kStrided && !tensor.is_nested() && tensor.has_storage(),
                    "Only a dense tensor can be marked as dynamic.");
  if (tensor.numel() == 0) return;
  const Place place(tensor);
  // An array has its dimensions in the order of their strides.
  int64_t outer = 1;
  for (int64_t other = 0; other < tensor.dim(); ++other) {
    if (tensor.stride(other) > tensor.stride(dim)) outer *= tensor.size(other);
  }
  Recording recording(*place.allocation.device);
  recording.recorder().bounder().mark(*typed_array(recording, place, tensor),
                                      {tensor.size(dim), bound, outer});
}

void resize_storage(c10::StorageImpl& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  if (bytes == storage.nbytes()) return;
  execute::Device& device = device_at(storage.device().index());
  c10::DataPtr data = allocate(device, bytes);
  OpScope scope;
  if (bytes > 0 && storage.nbytes() > 0) {
    Recording recording(device);
    const Allocation& before = Allocation::containing(storage.data());
    Allocation& after = Allocation::containing(data.get());
    after.untyped = before.untyped;
    if (!after.untyped.empty()) after.untyped.resize(bytes);
    after.array = before.array;
    if (after.array && after.array->type->bytes() < after.bytes) {
      const Type& type = *before.array->type;
      const int64_t more = (after.bytes - type.bytes() - 1) / item_size(type.dtype) + 1;
      after.array = recording.tape().array(transform(
          recording, Step::grow, recording.tape().use(before.array), type, more,
          [&](const hlo::Value& x) { return hlo::pad_dim(hlo::flatten(x), 0, 0, 0, more); }));
    }
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
  scope.finish(device);
}

void copy_bytes(void* destination, const void* source, int64_t bytes) {
  if (bytes == 0) return;
  const auto tensor_at = [&](const void* address) {
    const c10::Device device = torch_device(*Allocation::containing(address).device);
    return at::for_blob(const_cast<void*>(address), {bytes})
        .target_device(device)
        .options(at::TensorOptions(device).dtype(at::kByte))
        .make_tensor();
  };
  tensor_at(destination).copy_(tensor_at(source));
}

}  // namespace systole::aten
