#include "aten/dispatch/session.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>

#include "aten/device/generator.h"

namespace systole::aten {

Session::Session(execute::Device& device, const std::vector<at::Tensor>& inputs, bool with_offsets,
                 const std::vector<bool>& exact)
    : device_(device) {
  for (const at::Tensor& input : inputs) {
    TORCH_CHECK(input.device() == torch_device(device), "expected a tensor on ",
                torch_device(device), ", not ", input.device());
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    const at::Tensor& input = inputs[i];
    const bool as_it_is = with_offsets || exact[i] || input.is_non_overlapping_and_dense();
    add_placeholder(
        input,
        as_it_is ? input.strides().vec() : at::infer_dense_strides(input.sizes(), input.strides()),
        with_offsets ? input.storage_offset() : 0);
  }
}

trace::Slot Session::value_of(const at::Tensor& tensor) const {
  Recording recording(device_);
  return read(recording, tensor);
}

bool Session::has_written(size_t input) const {
  const at::Tensor& tensor = placeholders[input];
  return tensor.numel() > 0 && Place(tensor).allocation.array != stored_[input];
}

bool Session::is_constant(const trace::Array& array) const {
  const DeviceLock lock(device_);
  const bool has_value = array.job || array.buffer;
  require(has_value || array.type->bytes() == 0,
          "a captured function used a pending tensor that is not one of its arguments");
  return has_value;
}

void Session::add_placeholder(const at::Tensor& input, const Dims& strides, int64_t offset) {
  const size_t bytes =
      at::detail::computeStorageNbytes(input.sizes(), strides, input.itemsize(), offset);
  const at::Tensor& tensor = placeholders.emplace_back(
      make_tensor(device_, input.scalar_type(), input.sizes(), strides, bytes));
  tensor.unsafeGetTensorImpl()->set_storage_offset(offset);
  tensor._set_conj(input.is_conj());
  tensor._set_neg(input.is_neg());
  const auto array = std::make_shared<trace::Array>(
      std::make_shared<Type>(Type{storage_dtype(input.scalar_type()), input.sizes().vec()}));
  Recording recording(device_);
  const trace::Slot slot = tape.use(array);
  if (input.numel() > 0) write(recording, tensor, slot);
  stored_.push_back(input.numel() > 0 ? Place(tensor).allocation.array : nullptr);
}

std::vector<int32_t> with_fresh_keys(std::vector<int32_t> words,
                                     std::span<const trace::RandomWord> random_words,
                                     const execute::Device& device) {
  uint64_t key = 0;
  for (const trace::RandomWord& word : random_words) {
    if (word.starts_op) key = next_random_key(std::nullopt, device);
    words[word.position] = static_cast<int32_t>(key >> word.shift);
  }
  return words;
}

void pass_on_random_words(std::span<const trace::RandomWord> random_words) {
  trace::Capture* const capture = trace::context.capture;
  if (capture == nullptr) return;
  for (trace::RandomWord word : random_words) {
    word.position += capture->tape.nodes().back().first_word;
    capture->random_words.push_back(word);
  }
}

}  // namespace systole::aten
