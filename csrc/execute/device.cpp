#include "execute/device.h"

#include "execute/transfers.h"
#include "trace/capture.h"

namespace systole::execute {

using observe::Listener;

Device::Device(int index, PJRT_Device* handle, Executor& executor, compile::ProgramCache& programs,
               Memos& memos)
    : resources_{index, handle, executor},
      launches_(resources_, failures_),
      scheduler_(resources_, programs, launches_, failures_),
      recorder_(resources_, scheduler_, memos) {}

ArrayPtr Device::upload(hlo::TypePtr type, const void* data) {
  ArrayPtr array = execute::upload(resources_, std::move(type), data);
  recorder_.note_upload(array->type->bytes());
  return array;
}

void Device::download(const ArrayPtr& array, void* destination, const ViewSpan& needed) {
  DeviceLock lock(*this);
  const bool took_cut = lock.wait_for(*array, needed);
  lock.unlock();
  const observe::Time called = observe::now();
  // The value is there, so this is short. It must not be interrupted: it writes to the caller.
  if (!resources_.executor.answer_read(*array, destination)) {
    lock.lock();
    Download download(*array, destination);
    lock.unlock();
    download.finish();
  }
  notify(&Listener::transferred,
         observe::Transferred{observe::Direction::download, index(), array->type->bytes(), called});
  if (took_cut) notify(&Listener::waited_for, Cut::read);
}

ArrayPtr Device::copy_to(const ArrayPtr& array, Device& other) {
  DeviceLock lock(*this);
  lock.wait_for(*array);
  ArrayPtr result = copy(resources_, *array, other.resources_);
  other.recorder_.note_upload(array->type->bytes());
  return result;
}

LaunchId Device::flush(Cut cut) {
  DeviceLock lock(*this);
  lock.flush(cut);
  return launches_.latest();
}

ArrayPtr Device::run_alone(const Op& op, hlo::FragmentPtr fragment, const ArrayPtr& input,
                           std::span<const int32_t> words, RendezvousPtr rendezvous,
                           const TapeSettings& settings) {
  DeviceLock lock(*this);
  recorder_.cut(Cut::collective);
  recorder_.use_settings(settings);
  Tape& tape = recorder_.tape();
  const Slot operand = tape.use(input);
  ArrayPtr result = tape.array(
      tape.record(op, std::move(fragment), {&operand, 1}, words, hlo::Precision::highest));
  tape.set_rendezvous(std::move(rendezvous));
  lock.flush(Cut::collective);
  return result;
}

bool Device::finished(LaunchId launch) {
  const DeviceLock lock(*this);
  launches_.retire_finished();
  return !launches_.is_in_flight(launch);
}

void Device::wait(LaunchId launch) {
  DeviceLock lock(*this);
  launches_.wait(lock, launch);
}

void Device::synchronize() {
  DeviceLock lock(*this);
  const bool takes_cut = !recorder_.tape().empty();
  lock.flush(Cut::synchronize);
  launches_.wait(lock, launches_.latest());
  if (takes_cut) {
    lock.unlock();
    notify(&Listener::waited_for, Cut::synchronize);
    lock.lock();
  }
  raise_failures(failures_.unread(context.thread));
}

void Device::shut_down() {
  DeviceLock lock(*this);
  scheduler_.jobs().clear();
  if (!launches_.has_given_up()) launches_.wait(lock, launches_.latest());
}

void DeviceLock::flush(Cut cut) {
  recorder().cut(cut);
  scheduler().launch_all(*this, cut);
}

bool DeviceLock::wait_for(Array& array, const ViewSpan& needed) {
  const bool takes_cut = array.is_pending() && !recorder().tape().empty();
  if (array.is_pending()) flush(Cut::read);
  launches().wait(*this, array.launch);
  if (failures().has_failed(array)) {
    const Failures found = array.errors->failures_in(needed);
    if (std::ranges::any_of(found, [](const FailurePtr& one) { return !one->reported; })) recover();
    raise_failures(found);
  }
  require(static_cast<bool>(array.buffer), "the tpu device has been shut down");
  return takes_cut;
}

void DeviceLock::recover() {
  flush(Cut::synchronize);
  launches().wait(*this, launches().latest());
  failures().overtake(context.thread);
  failures().excuse_memory(context.thread, false);
}

Recording::Recording(Device& device, const TapeSettings& settings)
    : DeviceLock(device), tape_(tape_for(settings)) {}

Tape& Recording::tape_for(const TapeSettings& settings) const {
  if (context.capture != nullptr) return context.capture->tape;
  recorder().use_settings(settings);
  return recorder().tape();
}

Slot Recording::record(const Op& op, hlo::FragmentPtr fragment, std::span<const Slot> operands,
                       std::span<const int32_t> words, hlo::Precision precision,
                       int64_t weight) const {
  if (&tape_ == &recorder().tape()) recorder().count_node(op, weight);
  const Slot first = tape_.record(op, std::move(fragment), operands, words, precision);
  notify(&Listener::recorded, tape_, device().memory().allocated());
  return first;
}

}  // namespace systole::execute
