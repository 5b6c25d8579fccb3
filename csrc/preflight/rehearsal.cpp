#include "preflight/rehearsal.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace systole::graph {
namespace {

const Op& upload_op() {
  static const auto& op = *new Op("a copy from the host");
  return op;
}

// The first bytes of the number 1. A float8 gets 0.
uint64_t bits_of_one(DType dtype) {
  switch (real_type(dtype)) {
    case f16:
      return 0x3c00;
    case bf16:
      return 0x3f80;
    case f32:
      return std::bit_cast<uint32_t>(1.0F);
    case f64:
      return std::bit_cast<uint64_t>(1.0);
    default:
      return is_float8(dtype) ? 0 : 1;
  }
}

const Node& maker_of(const Tape& tape, Slot slot) {
  return *std::prev(std::ranges::upper_bound(tape.nodes(), slot, {}, &Node::first_result));
}

}  // namespace

size_t Rehearsal::number_of(Call call) {
  const auto [entry, is_new] =
      call_numbers_.try_emplace({call.fragment->digest, call.precision}, log_.calls.size());
  if (is_new) log_.calls.push_back(std::move(call));
  return entry->second;
}

void Rehearsal::note_call(const Op& op, const hlo::FragmentPtr& fragment,
                          std::span<const int32_t> words, hlo::Precision precision, bool captured,
                          int64_t tensor_bytes) {
  const std::lock_guard lock(mutex_);
  number_of({op.name, current_site, captured, fragment, {words.begin(), words.end()}, precision});
  most_tensor_bytes_ = std::max(most_tensor_bytes_, tensor_bytes);
}

void Rehearsal::note_upload(const ArrayPtr& array, int64_t tensor_bytes) {
  const std::lock_guard lock(mutex_);
  residents_[array.get()] = {array, &upload_op(), array->site};
  most_tensor_bytes_ = std::max(most_tensor_bytes_, tensor_bytes);
}

void Rehearsal::note_program(int64_t number, const std::string& text,
                             const pjrt::Options& options) {
  const std::lock_guard lock(mutex_);
  log_.programs[number] = {text, options};
}

void Rehearsal::note_launch(Tape& tape, const Program& program, int64_t tensor_bytes) {
  const std::lock_guard lock(mutex_);
  Recording& recording = log_.programs[program.number];
  if (recording.calls.empty()) {
    if (tape.meeting()) {
      // What ran here has stand-ins for its collectives.
      recording.text = program_text(tape, program.words).with_definitions();
      recording.options[pjrt::kReplicaChips] = tape.meeting()->team->chips;
    }
    for (const Node& node : tape.nodes()) {
      const auto words = tape.words().begin() + node.first_word;
      const auto count = static_cast<ptrdiff_t>(node.fragment->word_count);
      recording.calls.push_back(number_of({node.op->name,
                                           current_site,
                                           false,
                                           node.fragment,
                                           {words, words + count},
                                           node.precision}));
    }
  }

  int64_t bystanders = 0;
  std::erase_if(residents_, [&](const auto& entry) {
    const ArrayPtr array = entry.second.array.lock();
    bystanders += array ? array->stored().bytes() : 0;
    return !array;
  });
  for (const ArrayPtr& input : tape.inputs())
    bystanders -= residents_.contains(input.get()) ? input->stored().bytes() : 0;
  log_.launches.push_back(
      {program.number, bystanders, std::max(std::exchange(most_tensor_bytes_, 0), tensor_bytes)});

  for (const Tape::Output& output : tape.outputs()) {
    const ArrayPtr array = tape.array(output.slot);
    Resident resident{array, maker_of(tape, output.slot).op, array->site};
    if (output.donor != Tape::kNoDonor) {
      // A tensor that is updated in place is still known by the line that made it.
      const auto donor = residents_.extract(tape.inputs()[output.donor].get());
      if (donor && tape.overwrites(output)) resident.site = donor.mapped().site;
    }
    residents_[array.get()] = std::move(resident);
  }
  if (bystanders <= recording.most_bystanders) return;
  recording.most_bystanders = bystanders;
  recording.arrays.clear();
  for (const auto& [key, resident] : residents_) {
    if (const ArrayPtr array = resident.array.lock()) {
      const Type& type = array->stored();
      ++recording.arrays[{concat(type), resident.op->name, resident.site, type.bytes()}];
    }
  }
}

bool Rehearsal::read(const Array& array, void* destination) {
  std::unique_lock lock(mutex_);
  const auto resident = residents_.find(&array);
  const Op& op = resident != residents_.end() ? *resident->second.op : upload_op();
  lock.unlock();
  const Type& type = *array.type;
  const bool ones = setup.on_read(op.name, concat(type));
  if (!is_token(array)) return false;
  if (type.bytes() >= kLargeBytes) return true;
  const std::array<uint64_t, 2> element{ones ? bits_of_one(type.dtype) : 0};
  for (int64_t at = 0; at < type.bytes(); at += item_size(type.dtype))
    std::memcpy(static_cast<char*>(destination) + at, element.data(), item_size(type.dtype));
  return true;
}

Rehearsal::Log Rehearsal::log() {
  const std::lock_guard lock(mutex_);
  return log_;
}

}  // namespace systole::graph
