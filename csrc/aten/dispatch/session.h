#pragma once

#include "aten/device/storage.h"
#include "trace/capture.h"

namespace systole::aten {

// While this lives, the thread's ops go to a tape of their own, which is never launched. Sessions
// may nest.
class Session : public trace::Capture {
 public:
  // A stand-in with gaps is slow to read, so only those marked `exact` have the gaps of their
  // input.
  Session(execute::Device& device, const std::vector<at::Tensor>& inputs, bool with_offsets,
          const std::vector<bool>& exact);

  // The value that a tensor has now, in its own shape.
  trace::Slot value_of(const at::Tensor& tensor) const;
  bool has_written(size_t input) const;
  // Of an input of the tape that is no argument: whether it has a value, as an upload has. Fails
  // if it has none but has elements.
  bool is_constant(const trace::Array& array) const;

 private:
  struct Redirection {
    explicit Redirection(Session& session)
        : outer(std::exchange(trace::context.capture, &session)) {}
    ~Redirection() { trace::context.capture = outer; }

    trace::Capture* outer;
  };

  void add_placeholder(const at::Tensor& input, const Dims& strides, int64_t offset);

  execute::Device& device_;
  Redirection redirection_{*this};
  // By input: the array that its stand-in's storage started with.
  std::vector<trace::ArrayPtr> stored_;

 public:
  // By input: its stand-in.
  std::vector<at::Tensor> placeholders;
};

// For a call of what was captured: its words, with a new key for each random op.
std::vector<int32_t> with_fresh_keys(std::vector<int32_t> words,
                                     std::span<const trace::RandomWord> random_words,
                                     const execute::Device& device);
// If that call has just been recorded in a session, each call of the session's result draws anew.
void pass_on_random_words(std::span<const trace::RandomWord> random_words);

}  // namespace systole::aten
