#include "hlo/builder.h"

#include <algorithm>
#include <utility>

#include "base/invariant.h"
#include "hlo/attributes.h"

namespace systole::hlo {
namespace {

thread_local Builder* innermost = nullptr;

Ids ids_of(const Values& values) {
  Ids ids;
  ids.reserve(values.size());
  for (const Value& value : values) {
    expect(value.defined(), "an undefined tensor was used");
    ids.push_back(value.id());
  }
  return ids;
}

// XLA aborts on a shape whose size is negative or overflows.
void check_size(const Type& type) {
  double bytes = item_size(type.dtype);
  for (int64_t size : type.dims) {
    expect(size >= 0, "negative size in ", type);
    bytes *= static_cast<double>(std::max<int64_t>(size, 1));
  }
  require(bytes < 0x1p60, type, " is too large");
}

}  // namespace

int64_t Value::size(int64_t dim) const {
  expect(dim >= -rank() && dim < rank(), type_, " has no dimension ", dim);
  return type_.dims[dim < 0 ? dim + rank() : dim];
}

Builder::Builder() : outer_(std::exchange(innermost, this)) {}

Builder::~Builder() { innermost = outer_; }

Builder& Builder::current() { return *innermost; }

Value Builder::define(Type type) {
  check_size(type);
  function_.types.push_back(type);
  return {static_cast<Id>(function_.types.size() - 1), std::move(type)};
}

Value Builder::parameter(Type type) {
  Value value = define(std::move(type));
  function_.body.parameters.push_back(value.id());
  return value;
}

Values Builder::append(Opcode opcode, const Values& operands, std::vector<Type> types,
                       AttributesPtr attributes, std::vector<Block> regions, Hint hint) {
  Values results;
  for (Type& type : types) results.push_back(define(std::move(type)));
  block_->instructions.push_back({opcode, ids_of(operands), ids_of(results), std::move(attributes),
                                  std::move(regions), hint, location});
  return results;
}

Value Builder::hinted(const Value& result, Hint hint) {
  expect(!block_->instructions.empty() && block_->instructions.back().results[0] == result.id(),
         "only the last instruction can get a hint");
  block_->instructions.back().hint = hint;
  return result;
}

Block Builder::region(const std::vector<Type>& parameters, const RegionBody& body) {
  Values arguments;
  for (const Type& type : parameters) arguments.push_back(define(type));
  Block block{ids_of(arguments), {}, {}};
  Block* outer = std::exchange(block_, &block);
  try {
    block.results = ids_of(body(arguments));
  } catch (...) {
    block_ = outer;
    throw;
  }
  block_ = outer;
  return block;
}

Function Builder::finish(const Values& results) {
  function_.body.results = ids_of(results);
  return std::move(function_);
}

Value emit(Opcode opcode, const Values& operands, Type type) {
  return Builder::current().append(opcode, operands, {std::move(type)})[0];
}

Value emit(Opcode opcode, const Values& operands, Type type, Attributes&& attributes,
           std::vector<Block> regions) {
  return emit_many(opcode, operands, {std::move(type)}, std::move(attributes),
                   std::move(regions))[0];
}

Values emit_many(Opcode opcode, const Values& operands, std::vector<Type> types,
                 Attributes&& attributes, std::vector<Block> regions) {
  return Builder::current().append(opcode, operands, std::move(types), share(std::move(attributes)),
                                   std::move(regions));
}

}  // namespace systole::hlo
