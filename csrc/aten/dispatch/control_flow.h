#pragma once

#include "aten/dispatch/capture.h"
#include "trace/control_flow.h"

// `cond`, `while_loop` and `scan`, each recorded as one node. trace/control_flow.h says what they
// take.
namespace systole::aten {

// A branch, a loop's test or a loop's body.
struct CapturedBody {
  // Runs `function` on placeholders like `inputs`, on the same terms as a CapturedGraph.
  CapturedBody(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs,
               c10::DeviceIndex index);

  bool is_random() const { return !closure.random_words.empty(); }

  struct Result {
    c10::ScalarType dtype;
    Dims strides;
  };

  execute::Device& device;
  trace::Closure closure;
  std::vector<Result> results;
  std::vector<std::function<void()>> warnings;
  int64_t node_count = 0;
  bool may_never_end = false;
  // Whether it writes to an input. A region cannot, so it is then of no use.
  bool writes = false;
};

Tensors cond(const CapturedBody& if_true, const CapturedBody& if_false, const Tensors& arguments);
Tensors while_loop(const CapturedBody& test, const CapturedBody& body, const Tensors& arguments);
Tensors scan(const CapturedBody& body, const Tensors& arguments, size_t carried, size_t sliced,
             bool reverse);

}  // namespace systole::aten
