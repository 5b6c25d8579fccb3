#include "aten/dispatch/host_placeholders.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>
#include <torch/library.h>

#include "aten/dispatch/fallback.h"

namespace systole::aten {
namespace {

using torch::jit::Stack;

size_t large_bytes = 0;
std::atomic<int64_t> skipped = 0;

// Unlike malloc's, these blocks may be larger than the host's memory, and start as zeros.
class UntouchedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* block = bytes < large_bytes ? c10::alloc_cpu(kHeader + bytes)
                                      : mmap(nullptr, kHeader + bytes, PROT_READ | PROT_WRITE,
                                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    TORCH_CHECK_WITH(OutOfMemoryError, block != MAP_FAILED, "the host has no addresses for ", bytes,
                     " bytes");
    if (bytes >= large_bytes) madvise(block, kHeader + bytes, MADV_NOHUGEPAGE);
    *static_cast<size_t*>(block) = bytes;
    void* data = static_cast<char*>(block) + kHeader;
    return {data, data, release, at::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* destination, const void* source, size_t bytes) const override {
    default_copy_data(destination, source, bytes);
  }

 private:
  static constexpr size_t kHeader = 64;

  static void release(void* data) {
    if (data == nullptr) return;
    void* block = static_cast<char*>(data) - kHeader;
    const size_t bytes = *static_cast<size_t*>(block);
    if (bytes < large_bytes) return c10::free_cpu(block);
    munmap(block, kHeader + bytes);
  }
};

bool is_large(const at::Tensor& tensor) { return tensor.nbytes() >= large_bytes; }
bool is_large_float(const at::Tensor& tensor) {
  return is_large(tensor) && (tensor.is_floating_point() || tensor.is_complex());
}

bool any_of(c10::ArrayRef<c10::IValue> values, bool (*test)(const at::Tensor&)) {
  bool found = false;
  for (const c10::IValue& value : values) {
    map_tensors(value, [&](const at::Tensor& tensor) {
      found = found || test(tensor);
      return tensor;
    });
  }
  return found;
}

at::Tensor empty_on(c10::Device device, const at::Tensor& like) {
  return at::empty_strided(like.sizes(), like.strides(), like.options().device(device));
}

// What the op returns, if one of its results is large and can be told from the shapes alone.
std::optional<Stack> placeholder_results(const c10::OperatorHandle& op,
                                         c10::ArrayRef<c10::IValue> arguments) {
  const c10::FunctionSchema& schema = op.schema();
  const bool floats = any_of(arguments, is_large_float);
  Stack results;
  if (schema.is_mutable()) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
      if (alias != nullptr && alias->isWrite()) results.push_back(arguments[i]);
    }
    if (!floats || results.size() != schema.returns().size()) return std::nullopt;
    return any_of(results, is_large) ? std::optional(results) : std::nullopt;
  }
  if (!floats) return std::nullopt;
  for (const c10::IValue& argument : arguments) {
    results.push_back(map_tensors(argument, [](const at::Tensor& tensor) {
      return tensor.dim() == 0 ? tensor : empty_on(at::kMeta, tensor);
    }));
  }
  try {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &results);
  } catch (const std::exception&) {
    // The CPU's kernel knows the sizes that depend on data, and words the error if there is one.
    return std::nullopt;
  }
  if (!any_of(results, is_large)) return std::nullopt;
  for (c10::IValue& result : results) {
    result =
        map_tensors(result, [](const at::Tensor& tensor) { return empty_on(at::kCPU, tensor); });
  }
  return results;
}

void skip_if_large(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  keys =
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  const size_t count = op.schema().arguments().size();
  if (keys == c10::DispatchKeySet(c10::DispatchKey::CPU)) {
    if (std::optional<Stack> results = placeholder_results(op, torch::jit::last(*stack, count))) {
      torch::jit::drop(*stack, count);
      std::ranges::move(*results, std::back_inserter(*stack));
      ++skipped;
      return;
    }
  }
  op.redispatchBoxed(keys, stack);
}

// As opposed to making a view, or changing a tensor's geometry.
bool computes(const c10::OperatorHandle& op) {
  if (!op.hasSchema() || op.hasKernelForDispatchKey(c10::DispatchKey::BackendSelect) ||
      op.hasTag(at::Tag::inplace_view) || op.schema().name().starts_with("aten::set_") ||
      op.schema().name().starts_with("aten::resize"))
    return false;
  const auto is_view = [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  };
  return std::ranges::none_of(op.schema().returns(), is_view) &&
         (op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || op.schema().name() == "aten::copy_");
}

}  // namespace

void use_host_placeholders(size_t least_bytes) {
  large_bytes = least_bytes;
  c10::SetCPUAllocator(new UntouchedAllocator, UINT8_MAX);
  // Every call on every thread passes this key just before its kernel. A dispatch mode would hold
  // for one thread, and would make PyTorch choose other ops than it does in a real run.
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect,
                                      __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findOp(name);
    if (name.name.starts_with("aten::") && op && computes(*op)) {
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<skip_if_large>());
    }
  }
}

int64_t skipped_host_ops() { return skipped; }

}  // namespace systole::aten
