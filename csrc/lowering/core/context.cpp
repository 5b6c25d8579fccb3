#include "lowering/core/context.h"

#include <utility>

namespace systole::lowering {
namespace {

thread_local Context* innermost = nullptr;

std::vector<int> host_sources(const Tensors& numbers) {
  std::vector<int> sources;
  for (const Tensor& number : numbers) {
    require(number.on_host && !is_complex(number.dtype()), "expected a real number on the host");
    sources.push_back(number.source);
  }
  return sources;
}

}  // namespace

Context::Context(const Facts& facts, const Forms& forms, DType default_dtype)
    : facts(facts),
      forms(forms),
      default_dtype(default_dtype),
      outer_(std::exchange(innermost, this)) {}

Context::~Context() { innermost = outer_; }

Context& Context::current() { return *innermost; }

Value Context::scalar(HostScalar scalar, Folding folding) {
  return fragment.scalar(scalars.emplace_back(std::move(scalar)).dtype, folding);
}

const Facts& facts() { return Context::current().facts; }

DType destination_dtype(DType otherwise) {
  return Context::current().destination_dtype.value_or(otherwise);
}

void update(const Tensor& argument, const Value& value) {
  require(argument.source >= 0 && !argument.on_host, "only a tensor on the device can be written");
  require(value.dims() == argument.dims(), "cannot write ", value.type(), " to ", argument.type());
  Context::current().updates.emplace_back(argument.source, value.to(argument.dtype()));
}

Value on_host(const Tensors& numbers, DType dtype, HostFunction function) {
  return Context::current().scalar(
      {.dtype = dtype, .sources = host_sources(numbers), .function = std::move(function)});
}

void guard(const Tensors& numbers, HostFunction holds, std::string message) {
  Context::current().guards.push_back(
      {host_sources(numbers), std::move(holds), std::move(message)});
}

void guard_positive(const Tensor& number, std::string message) {
  guard({number}, [](auto numbers) { return numbers[0] > 0; }, std::move(message));
}

void guard_not_negative(const Tensor& number, std::string message) {
  guard({number}, [](auto numbers) { return numbers[0] >= 0; }, std::move(message));
}

void raise_if(const Value& failed, ErrorKind kind, std::string message, const Value& detail) {
  Context::current().fragment.check(failed, detail, {kind, std::move(message)});
}

Value checked_index(const Value& index, int64_t size, ErrorKind kind, bool wrap) {
  require(index.dtype() == i64 || index.dtype() == i32, "indices must be int64 or int32");
  const DType dtype = index_type(size);
  const Value wide = index.to(promote(index.dtype(), dtype));
  raise_if((wide < (wrap ? -size : 0)) | (wide >= size), kind,
           concat("index out of range: index {} is out of bounds for a dimension of size ", size),
           wide);
  const Value narrow = index.to(dtype);
  return wrap ? select(narrow < 0, narrow + size, narrow) : narrow;
}

}  // namespace systole::lowering
