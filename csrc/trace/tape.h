#pragma once

#include <functional>

#include "base/cache_key.h"
#include "hlo/printer.h"
#include "padding/padder.h"
#include "trace/array.h"
#include "trace/rendezvous.h"

namespace systole::trace {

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
  hlo::Location location() const;

  const Op* op;
  hlo::FragmentPtr fragment;
  hlo::Precision precision;
  uint32_t first_operand;
  uint32_t first_word;
  Slot first_result;
  // From the context in which it was recorded.
  CallId call;
  ListCallId list_call;
  ThreadId thread;
  LineId line;
  History history;
  // Set if it reads a part of its operand, or writes its second operand to a part of its first.
  ViewSpan view;
};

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
  ~Tape() { count_as_queued(false); }
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;
  // It keeps its settings.
  void clear();
  const TapeSettings& settings() const { return settings_; }
  void set_settings(const TapeSettings& settings) { settings_ = settings; }

  Slot use(const ArrayPtr& array);
  // Returns the slot of the first result; the others follow it.
  Slot record(const Op& op, hlo::FragmentPtr fragment, std::span<const Slot> operands,
              std::span<const int32_t> words, hlo::Precision precision);
  void set_view(ViewSpan view) { nodes_.back().view = std::move(view); }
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
  const RendezvousPtr& rendezvous() const { return rendezvous_; }
  void set_rendezvous(RendezvousPtr rendezvous) { rendezvous_ = std::move(rendezvous); }
  // Whether the ranks have agreed on it as it is, so that it cannot be padded or divided.
  bool is_settled() const { return rendezvous_ && rendezvous_->scope != Rendezvous::Scope::region; }

  // Set on a piece of irregular code, whose views will come at other offsets.
  bool is_irregular() const { return is_irregular_; }
  void set_irregular() { is_irregular_ = true; }

  // Puts them in the order of their first uses, as in a part of a longer tape, which may have the
  // same program. It drops the unused ones that an op leaves if it raises or only wants a handle:
  // they would be parameters whose types are not in the key.
  void order_inputs();
  // How many references to an array will have gone by the launch.
  using Leaving = std::function<int(const Array&)>;
  // Settles the outputs, the donations and the key, by who holds the arrays now. Tapes are sealed
  // in the order in which they will run.
  void seal(const Leaving& leaving = nullptr);
  // Open tapes that together do what this one did. It is left empty.
  std::vector<std::unique_ptr<Tape>> divide(std::span<const Part> parts,
                                            const Replacements& replacements = {});
  // Likewise, two sealed tapes for a sealed one. They keep and donate what it would have.
  std::array<std::unique_ptr<Tape>, 2> halve();
  // Of a sealed tape: a copy with no arrays, for another thread to print.
  std::unique_ptr<const Tape> outline() const;

  bool empty() const { return nodes_.empty(); }
  bool has_checks() const { return has_checks_; }
  // Whether it has any that do not just repeat a forward op's.
  bool has_new_checks() const { return has_new_checks_; }
  // Of a sealed tape: whether it has to be launched.
  bool has_work() const { return !outputs_.empty() || has_checks(); }
  // Whether leaving it out would change nothing.
  bool is_dead() const;
  // Whose ops it has, if they are all one thread's.
  ThreadId thread() const;
  size_t slot_count() const { return results_.size(); }
  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<ArrayPtr>& inputs() const { return inputs_; }
  // Of a sealed tape: the types that its inputs' buffers will have at the launch.
  const std::vector<const Type*>& input_types() const { return input_types_; }
  const std::vector<Output>& outputs() const { return outputs_; }
  const std::vector<int32_t>& words() const { return words_; }
  std::span<const Slot> operands(const Node& node) const {
    return {operands_.data() + node.first_operand, node.fragment->array_count};
  }
  const ArrayPtr& result(const Output& output) const { return results_[output.slot].array; }
  const Type& type_of(const Output& output) const { return **results_[output.slot].type; }
  // The input that is the old value of the same tensor, or kNoDonor.
  int overwritten_by(const Output& output) const { return results_[output.slot].overwrites; }
  bool overwrites(const Output& output) const { return overwritten_by(output) == output.donor; }
  // Adds what its nodes compute, and from which values.
  void add_nodes_to(CacheKey& key) const;
  // Of a sealed tape. Equal for tapes that differ only in their arrays' contents and their scalars.
  const CacheKey& key() const { return key_; }
  // Of a sealed tape. Equal in all processes that are about to run the same program.
  uint64_t fingerprint() const;

 private:
  struct Result {
    const hlo::TypePtr* type;
    ArrayPtr array;
    int overwrites = kNoDonor;
    // The result that its tensor started as, if that was made from nothing, as by `zeros`.
    std::optional<Slot> created_as;
  };

  // Once `expendable_` is set, and only the wanted results have handles.
  void finish_sealing();
  void choose_donors();
  void count_as_queued(bool is_queued);

  TapeId id_;
  TapeSettings settings_;
  bool has_checks_ = false, has_new_checks_ = false, is_queued_ = false, is_irregular_ = false;
  RendezvousPtr rendezvous_;
  std::vector<Node> nodes_;
  std::vector<Slot> operands_;
  std::vector<int32_t> words_;
  std::vector<ArrayPtr> inputs_;
  std::vector<const Type*> input_types_;
  // By input: whether nothing needs it after this tape.
  std::vector<uint8_t> expendable_;
  std::vector<Result> results_;
  std::vector<Output> outputs_;
  CacheKey key_;
  // By input, for whichever method is running. Kept for its capacity.
  std::vector<uint8_t> flags_;
};

}  // namespace systole::trace
