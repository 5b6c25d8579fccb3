#pragma once

#include <map>
#include <unordered_map>

#include "compile/program.h"
#include "pjrt/options.h"

namespace systole::graph {

// A run on this host of what is meant for a chip that is not there. It keeps the programs, to be
// compiled for that chip, and notes what is in memory at each launch.
class Rehearsal {
 public:
  // The callbacks run with no lock held.
  struct Setup {
    // Nothing is compiled or run, and arrays take no memory.
    bool shapes_only = false;
    std::string kind;
    int64_t capacity = 0;
    // For the plugin that runs the programs here, which does not know the chip's options.
    pjrt::Options local_options;
    // Returns a number for the user's current line.
    std::function<int32_t()> locate;
    // Takes the op that made the array. Returns whether a placeholder is all ones, or all zeros.
    std::function<bool(const std::string& op, const std::string& type)> on_read;
    std::function<void(const std::string& op, const std::string& reason)> on_fallback;
  };
  // An op with these types and arguments, where it was first called.
  struct Call {
    std::string op;
    int32_t site;
    // Whether that was inside a compiled graph.
    bool captured;
    hlo::FragmentPtr fragment;
    std::vector<int32_t> words;
    hlo::Precision precision;
  };
  // Arrays that are alike: their type, op, site, and the bytes of one.
  using Kind = std::tuple<std::string, std::string, int32_t, int64_t>;
  struct Recording {
    std::string text;
    pjrt::Options options;
    // Positions in `calls`, by node. Empty until its first launch.
    std::vector<size_t> calls;
    // The most bytes that arrays other than its inputs took at any of its launches, and how many
    // arrays of each kind there were during that one.
    int64_t most_bystanders = -1;
    std::map<Kind, int64_t> arrays;
  };
  struct Launch {
    int64_t program;
    // Bytes of the arrays that are on the device and are not its inputs.
    int64_t bystanders;
    // The most that tensors took, computed yet or not, since the launch before.
    int64_t tensors;
  };
  struct Log {
    std::vector<Call> calls;
    std::map<int64_t, Recording> programs;
    std::vector<Launch> launches;
  };

  // It lasts until the process ends, and has to begin before the plugin is opened.
  static void begin(Setup setup) { current_ = new Rehearsal(std::move(setup)); }
  static Rehearsal* current() { return current_; }
  // Whether an upload of this type is left out. Small ones often steer the script, and are kept.
  static bool skips(const Type& type) { return shapes_only() && type.bytes() > 4096; }
  static bool is_token(const Array& array) {
    return shapes_only() && (array.launch > 0 || skips(*array.type));
  }
  static bool shapes_only() { return current_ != nullptr && current_->setup.shapes_only; }

  void note_call(const Op& op, const hlo::FragmentPtr& fragment, std::span<const int32_t> words,
                 hlo::Precision precision, bool captured, int64_t tensor_bytes);
  void note_upload(const ArrayPtr& array, int64_t tensor_bytes);
  void note_program(int64_t number, const std::string& text, const pjrt::Options& options);
  void note_launch(Tape& tape, const Program& program, int64_t tensor_bytes);
  // Returns whether it gave a placeholder, because the array has no values.
  bool read(const Array& array, void* destination);
  Log log();

  const Setup setup;
  // A host tensor of this size is not computed, and its memory stays untouched.
  static constexpr int64_t kLargeBytes = 1 << 20;

 private:
  struct Resident {
    std::weak_ptr<Array> array;
    const Op* op;
    int32_t site;
  };

  explicit Rehearsal(Setup setup) : setup(std::move(setup)) {}
  size_t number_of(Call call);

  static inline Rehearsal* current_ = nullptr;
  std::mutex mutex_;
  Log log_;
  std::map<std::pair<std::array<int64_t, 2>, hlo::Precision>, size_t> call_numbers_;
  std::unordered_map<const Array*, Resident> residents_;
  int64_t most_tensor_bytes_ = 0;
};

}  // namespace systole::graph
