#pragma once

#include "lowering/core/facts.h"
#include "lowering/core/tensor.h"

// What a lowering can do beyond computing its results.
namespace systole::lowering {

class Forms;

using HostFunction = std::function<double(std::span<const double>)>;

// How the host makes one of a fragment's scalars on each call.
struct HostScalar {
  // In place of an operand: a word of the call's random key.
  static constexpr int kRandomLow = -1, kRandomHigh = -2;

  DType dtype;
  std::vector<int> sources;
  bool checked = false;
  HostFunction function = nullptr;
};

// A condition on the host's numbers, tested on each call.
struct Guard {
  std::vector<int> sources;
  HostFunction holds;
  std::string message;
};

// Collects one op's fragment, on the thread that lowers it.
class Context {
 public:
  Context(const Facts& facts, const Forms& forms, DType default_dtype);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  static Context& current();
  Value scalar(HostScalar scalar, Folding folding = Folding::never);

  const Facts& facts;
  const Forms& forms;
  const DType default_dtype;
  std::optional<DType> destination_dtype;
  FragmentBuilder fragment;
  std::vector<HostScalar> scalars;
  std::vector<Guard> guards;
  // An operand's position and its new value.
  std::vector<std::pair<int, Value>> updates;

 private:
  Context* outer_;
};

// Of the target that the op is lowered for.
const Facts& facts();

// The dtype of the first `out`, or of `self` in an in-place op; `otherwise` in a functional one.
DType destination_dtype(DType otherwise);

// Writes to an argument, other than as the op's result.
void update(const Tensor& argument, const Value& value);

// `function` of the host's numbers, computed there in double precision.
Value on_host(const Tensors& numbers, DType dtype, HostFunction function);
// Raises RuntimeError at the call unless the host's numbers satisfy `holds`.
void guard(const Tensors& numbers, HostFunction holds, std::string message);
void guard_positive(const Tensor& number, std::string message);
void guard_not_negative(const Tensor& number, std::string message);

// Makes the results raise, when they are read, if `failed` has a true element. A "{}" in the
// message stands for `detail` there. Not for use inside a loop's body.
void raise_if(const Value& failed, ErrorKind kind, std::string message, const Value& detail = {});

// Checks that indices lie in [0, size) or, with `wrap`, in [-size, size). Returns them without
// negatives, and 32 bits wide where `size` allows.
Value checked_index(const Value& index, int64_t size, ErrorKind kind, bool wrap = false);

}  // namespace systole::lowering
