#include "execute/repadder.h"

#include "dynamic/thresholds.h"
#include "padding/relayout.h"

namespace systole::execute {
namespace {

// The host keeps its latest few copies whatever their size, and more within a budget.
constexpr size_t kLeastHostCopies = 8;
constexpr int64_t kHostBudgetBytes = 32 << 20, kLeastBytesCounted = 2 << 10;
constexpr size_t kMostRaggedTypes = 64;
// After so many programs that each pad an upload of one size, the next uploads are fetched instead,
// up to a size that takes about as long to fetch as such a program takes to compile.
constexpr int64_t kMostPaddedByProgram = 4, kMostFetchedBytes = 64 << 20;

const Op& change_of_padding() {
  static const auto& op = *new Op("change of padding");
  return op;
}

}  // namespace

bool Repadder::wants_host_copy(const Type& type) const {
  if (type.dims.empty()) return false;
  const auto agree = [](int64_t wanted, int64_t size) { return wanted < 0 || wanted == size; };
  return type.bytes() <= dynamic::kLargeCopyBytes ||
         std::ranges::any_of(ragged_, [&](const Type& known) {
           return known.dtype == type.dtype && std::ranges::equal(known.dims, type.dims, agree);
         });
}

void Repadder::forget_sizes() {
  ragged_.clear();
  padded_by_program_ = 0;
}

void Repadder::note_ragged(const Type& type, const padding::Layout& layout) {
  if (wants_host_copy(type)) return;
  if (ragged_.size() == kMostRaggedTypes) ragged_.pop_front();
  Dims& dims = ragged_.emplace_back(type).dims;
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    if (padding::varies(layout.axes[dim])) dims[dim] = -1;
  }
}

void Repadder::keep_host_copy(const ArrayPtr& array, Transfers::Bytes elements) {
  array->host_copy = std::move(elements);
  host_bytes_ +=
      host_copies_.emplace_back(array, std::max(array->type->bytes(), kLeastBytesCounted)).second;
  for (; host_bytes_ > kHostBudgetBytes && host_copies_.size() > kLeastHostCopies;
       host_copies_.pop_front()) {
    if (const ArrayPtr old = host_copies_.front().first.lock()) old->host_copy = nullptr;
    host_bytes_ -= host_copies_.front().second;
  }
}

void Repadder::queue(const std::vector<dynamic::Repadding>& repaddings,
                     const TapeSettings& settings, Cut cut) {
  for (const dynamic::Repadding& change : repaddings) {
    const Array& array = *change.array;
    if (array.host_copy) {
      transfers_.queue_upload(change.array, array.host_copy, change.to);
      continue;
    }
    if (!array.is_computed && !change.from) {
      note_ragged(*array.type, *change.to);
      if (padded_by_program_ >= kMostPaddedByProgram && array.type->bytes() <= kMostFetchedBytes &&
          transfers_.queue_round_trip(change.array, change.to))
        continue;
      ++padded_by_program_;
    }
    queue_program(change, settings, cut);
  }
}

// One program for several arrays would be compiled anew for each combination of their bounds.
void Repadder::queue_program(const dynamic::Repadding& change, const TapeSettings& settings,
                             Cut cut) {
  const padding::Padded padded =
      padding::relayout(*change.array->type, change.from, change.to, memos_);
  std::unique_ptr<Tape> tape = queue_.blank_tape();
  tape->set_settings(settings);
  const Slot operand = tape->use(change.array);
  const QueuedArray result(tape->array(tape->record(
      change_of_padding(), padded.fragment, {&operand, 1}, padded.words, hlo::Precision::highest)));
  queue_.add(std::move(tape), cut);
  // Tensors point to the array, so it is the buffer that is exchanged.
  const auto exchange = [this, result, array = QueuedArray(change.array),
                         layout = change.to](Lock& /*lock*/) {
    failures_.apply_to(*array.get());
    array->held = layout;
    array->buffer = std::move(result->buffer);
    array->launch = result->launch;
    array->arrival = nullptr;
    if (!array->buffer) array->errors = result->errors;
  };
  change.array->job = queue_.add({exchange});
}

}  // namespace systole::execute
