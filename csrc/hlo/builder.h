#pragma once

#include <functional>

#include "base/error.h"
#include "hlo/ir.h"

namespace systole::hlo {

// An array in the function that is being built. Default-constructed, it is undefined.
class Value {
 public:
  Value() = default;
  Value(Id id, Type type) : id_(id), type_(std::move(type)) {}

  bool defined() const { return id_ >= 0; }
  Id id() const { return id_; }
  const Type& type() const { return type_; }
  DType dtype() const { return type_.dtype; }
  const Dims& dims() const { return type_.dims; }
  int64_t rank() const { return std::ssize(type_.dims); }
  int64_t numel() const { return type_.numel(); }
  // A negative `dim` counts from the end.
  int64_t size(int64_t dim) const;
  // Converts by value. Complex numbers lose their imaginary part, except on the way to `pred`.
  Value to(DType dtype) const;

 private:
  Id id_ = -1;
  Type type_;
};

using Values = std::vector<Value>;
using RegionBody = std::function<Values(const Values&)>;

// While a Builder lives, the ops that its thread calls are appended to its function.
class Builder {
 public:
  Builder();
  ~Builder();
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  static Builder& current();

  Value parameter(Type type);
  Values append(Opcode opcode, const Values& operands, std::vector<Type> types,
                AttributesPtr attributes = {}, std::vector<Block> regions = {},
                Hint hint = Hint::none);
  // Gives a hint to the instruction that made `result`, which must be the last one appended.
  Value hinted(const Value& result, Hint hint);
  Block region(const std::vector<Type>& parameters, const RegionBody& body);
  Function finish(const Values& results);

  // That of the instructions which are appended next.
  Location location;

 private:
  Value define(Type type);

  Function function_;
  Block* block_ = &function_.body;
  Builder* outer_;
};

// These append an instruction to the current builder's function, and return its results.
Value emit(Opcode opcode, const Values& operands, Type type);
Value emit(Opcode opcode, const Values& operands, Type type, Attributes&& attributes,
           std::vector<Block> regions = {});
Values emit_many(Opcode opcode, const Values& operands, std::vector<Type> types,
                 Attributes&& attributes, std::vector<Block> regions = {});

}  // namespace systole::hlo
