#pragma once

#include <functional>

#include "hlo/printer.h"
#include "padding/padder.h"
#include "trace/array.h"
#include "trace/meeting.h"

namespace systole::graph {

// The op that a node stands for. It lives as long as the process.
struct Op {
  explicit Op(std::string name)
      : name(std::move(name)),
        hash(std::hash<std::string>()(this->name)),
        repeats_checks(this->name.find("_backward") != std::string::npos) {}
  std::string name;
  uint64_t hash;
  // Whether it only checks what its forward op has, so that a step need not wait for it.
  bool repeats_checks;
};

struct Node {
  const Op* op;
  hlo::FragmentPtr fragment;
  hlo::Precision precision;
  uint32_t first_operand;
  uint32_t first_word;
  Slot first_result;
  // The call on lists of tensors that it is part of, or 0.
  uint64_t list_call;
  ThreadId thread;
  // Set if it reads a part of its operand, or writes its second operand to a part of its first.
  Window window;
};

// A number of its own for the op on lists that the thread is recording tensor by tensor, or 0.
inline uint64_t& current_list_call() {
  thread_local uint64_t call = 0;
  return call;
}

// Ops in the order they were called, which will run as one program.
class Tape {
 public:
  static constexpr int kNoDonor = -1;
  struct Output {
    Slot slot;
    int donor = kNoDonor;  // The input whose buffer it takes over.
  };

  // Nodes by their index, in an order that they can run in.
  using Part = Dims;
  // By node: what runs in its place, if anything.
  using Replacements = std::vector<std::shared_ptr<const padding::Padded>>;

  Tape() { clear(); }
  void clear();

  Slot use(const ArrayPtr& array);
  // Returns the slot of the first result; the others follow it.
  Slot record(const Op& op, hlo::FragmentPtr fragment, std::span<const Slot> operands,
              std::span<const int32_t> words, hlo::Precision precision);
  void set_window(Window window) { nodes_.back().window = std::move(window); }
  // A handle to the value in a slot. What has a handle at the cut is what the program returns.
  ArrayPtr array(Slot slot);
  Array* handle(Slot result) const { return results_[result].array.get(); }
  bool is_wanted(Slot result) const { return results_[result].array.use_count() > 1; }
  // Notes that `slot` is written over `old`, and so should get its buffer.
  void overwrite(const Array& old, Slot slot);
  std::vector<bool> overwritten_inputs() const;
  // Bytes of uploads that nothing but this tape keeps alive.
  int64_t orphaned_upload_bytes() const;

  // Set on a tape that has collectives.
  const MeetingPtr& meeting() const { return meeting_; }
  void set_meeting(MeetingPtr meeting) { meeting_ = std::move(meeting); }

  // An op that raised, or that only wanted a handle, leaves these behind. They would be parameters
  // whose types are not in the key.
  void drop_unused_inputs();
  // How many references to an array will have gone by the launch.
  using Leaving = std::function<int(const Array&)>;
  // Ends the recording: settles the outputs, the donations and the key.
  void seal(int64_t options_id, const Leaving& leaving = nullptr);
  void unseal();
  // Open tapes that together do what this one did. It is left empty.
  std::vector<std::unique_ptr<Tape>> divide(std::span<const Part> parts,
                                            const Replacements& replacements = {});

  bool sealed() const { return sealed_; }
  bool empty() const { return nodes_.empty(); }
  bool has_checks() const { return check_count_ > 0; }
  bool has_new_checks() const { return has_new_checks_; }
  // Of a sealed tape: whether it has to be launched.
  bool has_work() const { return !outputs_.empty() || has_checks(); }
  // Whether leaving it out would change nothing.
  bool is_dead() const;
  size_t check_count() const { return check_count_; }
  size_t slot_count() const { return results_.size(); }
  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<ArrayPtr>& inputs() const { return inputs_; }
  const std::vector<Output>& outputs() const { return outputs_; }
  const std::vector<int32_t>& words() const { return words_; }
  std::span<const Slot> operands(const Node& node) const {
    return {operands_.data() + node.first_operand, node.fragment->array_count};
  }
  Array& result(const Output& output) const { return *results_[output.slot].array; }
  // Whether its donor is the old value of the same tensor.
  bool overwrites(const Output& output) const {
    return results_[output.slot].overwrites == output.donor;
  }
  // Equal for tapes that differ only in their arrays' contents and their scalars.
  const std::vector<int64_t>& key() const { return key_; }

 private:
  struct Result {
    const hlo::TypePtr* type;
    ArrayPtr array;
    int overwrites = kNoDonor;
    // The result that its tensor started as, if that was made from nothing, as by `zeros`.
    std::optional<Slot> born_as;
  };

  void choose_donors(const Leaving& leaving);

  bool sealed_ = false, has_new_checks_ = false;
  uint64_t serial_ = 0;
  size_t check_count_ = 0;
  MeetingPtr meeting_;
  std::vector<Node> nodes_;
  std::vector<Slot> operands_;
  std::vector<int32_t> words_;
  std::vector<ArrayPtr> inputs_;
  std::vector<Result> results_;
  std::vector<Output> outputs_;
  std::vector<int64_t> key_;
  std::vector<bool> donatable_;
};

}  // namespace systole::graph
