#include "execute/device.h"

#include "trace/capture.h"

namespace systole::execute {

using observe::Listener;

Device::Device(int index, PJRT_Device* handle, Executor& executor, compile::ProgramCache& programs,
               Memos& memos)
    : resources_{index, handle, executor, programs},
      queue_(resources_.memory),
      launches_(resources_, failures_, waits_),
      launcher_(resources_, queue_, launches_, failures_),
      transfers_(resources_, queue_, scheduler_, launches_, failures_, waits_),
      repadder_(queue_, transfers_, failures_, memos),
      recorder_(resources_, queue_, repadder_, memos),
      scheduler_(mutex_, resources_, queue_, launcher_, waits_) {}

MemoryReport Device::memory_report() {
  DeviceLock(*this).launches().retire_finished();
  return memory().report();
}

ArrayPtr Device::upload(hlo::TypePtr type, const void* data,
                        const std::shared_ptr<const void>& lender) {
  auto array = std::make_shared<Array>(std::move(type));
  const int64_t size = array->type->bytes();
  DeviceLock lock(*this);
  transfers_.upload(lock, array, data, lender);
  recorder_.note_upload(size);
  if (!repadder_.wants_host_copy(*array->type)) return array;
  Transfers::Bytes elements = [&] {
    const Unlocked unlocked(lock);
    const auto* bytes = static_cast<const std::byte*>(data);
    return std::make_shared<const std::vector<std::byte>>(
        bytes, executor().keeps_upload(*array->type) ? bytes + size : bytes);
  }();
  repadder_.keep_host_copy(array, std::move(elements));
  return array;
}

void Device::download(const ArrayPtr& array, HostMemory destination, const ViewSpan& needed) {
  void* const data = destination.data;
  const auto download = std::make_shared<Download>(std::move(destination));
  const observe::Time start = observe::now();
  DeviceLock lock(*this);
  const bool took_cut = lock.wait_for_buffer(*array, Cut::read);
  if (!executor().runs_ahead() || failures_.has_failed(*array) || !array->buffer)
    lock.wait_for(*array, needed);
  const observe::Time called = observe::now();
  const bool is_answered = !executor().runs_ahead() && [&] {
    const Unlocked unlocked(lock);
    return resources_.executor.answer_read(*array, data);
  }();
  // It starts before the launch has ended, and travels with the results of its checks.
  const pjrt::CompletionPtr done =
      is_answered ? pjrt::succeeded() : download->start(lock, *array, true);
  waits_.wait(lock, *done);
  lock.wait_for(*array, needed);
  if (done->error) throw in_download(*done->error);
  transfers_.finish(lock, [](const Transfers::Pending& pending) {
    return pending.thread == context.thread && !pending.host.empty();
  });
  lock.unlock();
  download->deliver();
  notify(&Listener::transferred, observe::Transferred{observe::Direction::download, index(),
                                                      array->type->bytes(), called, done});
  notify(&Listener::waited, observe::Waited{Cut::read, took_cut, observe::seconds_since(start)});
}

void Device::start_download(const ArrayPtr& array, HostMemory destination) {
  if (!executor().runs_ahead()) return download(array, std::move(destination));
  DeviceLock lock(*this);
  if (array->is_on_open_tape()) recorder_.cut(Cut::read);
  transfers_.queue_download(array, std::move(destination));
  scheduler_.hand_over(lock);
}

void Device::finish_copies_of(std::span<const std::byte> host, bool will_write) {
  DeviceLock lock(*this);
  transfers_.finish(lock, [&](const Transfers::Pending& pending) {
    return (will_write || pending.source) && !pending.host.empty() &&
           pending.host.data() < host.data() + host.size() &&
           host.data() < pending.host.data() + pending.host.size();
  });
}

ArrayPtr Device::copy_to(const ArrayPtr& array, Device& other) {
  // PJRT has no copy within a chip.
  if (other.handle() == handle()) {
    const auto bytes = std::make_shared<std::vector<std::byte>>(array->type->bytes());
    download(array, {bytes->data(), bytes});
    return other.upload(array->type, bytes->data(), bytes);
  }
  auto result = std::make_shared<Array>(array->type);
  DeviceLock lock(*this);
  lock.wait_for(*array);
  const pjrt::BufferPtr buffer = array->buffer;
  result->layout = result->held = array->held;
  lock.unlock();
  DeviceLock others(other);
  other.transfers_.copy(others, result, *buffer);
  other.recorder_.note_upload(array->type->bytes());
  return result;
}

void Device::flush(Cut cut) { DeviceLock(*this).flush(cut); }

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

Milestone Device::milestone() { return DeviceLock(*this).recorder().milestone(); }

bool Device::has_passed(const Milestone& milestone) {
  DeviceLock lock(*this);
  if (!*milestone) recorder_.cut(Cut::event);
  const JobId job = **milestone;
  scheduler_.hurry(lock, job);
  launches_.retire_finished();
  const auto is_before = [&](const Transfers::Pending& pending) { return pending.job <= job; };
  if (!queue_.is_past(job) || launches_.last_up_to(job) || !transfers_.have_finished(is_before))
    return false;
  transfers_.finish(lock, is_before);
  return true;
}

void Device::wait_for(const Milestone& milestone) {
  DeviceLock lock(*this);
  if (!*milestone) lock.flush(Cut::event);
  const JobId job = **milestone;
  scheduler_.wait_for(lock, job);
  launches_.wait(lock, launches_.last_up_to(job));
  transfers_.finish(lock, [&](const Transfers::Pending& pending) { return pending.job <= job; });
}

void Device::when_idle(std::function<void()> callback) {
  DeviceLock lock(*this);
  recorder_.cut(Cut::event);
  queue_.add({[this, callback = std::move(callback), job = queue_.latest()](Lock& /*lock*/) {
    // The last owner to let go calls back.
    const std::shared_ptr<void> token(nullptr, [callback](void*) { callback(); });
    launches_.hold_until_idle(token);
    transfers_.hold_until_idle(job, token);
  }});
  scheduler_.hand_over(lock);
}

void Device::finish(Cut cut) { DeviceLock(*this).finish(cut); }

void Device::synchronize() {
  DeviceLock lock(*this);
  const observe::Time start = observe::now();
  const bool takes_cut = !recorder_.tape().empty();
  lock.finish(Cut::synchronize);
  {
    const Unlocked unlocked(lock);
    notify(&Listener::waited,
           observe::Waited{Cut::synchronize, takes_cut, observe::seconds_since(start)});
  }
  transfers_.finish(lock, [](const Transfers::Pending& /*any*/) { return true; });
  raise_failures(failures_.unread(context.thread));
}

void Device::shut_down() {
  DeviceLock lock(*this);
  if (waits_.has_given_up()) return;
  scheduler_.pause(lock);
  launches_.wait(lock, launches_.latest());
  const auto over = std::make_shared<Signal>();
  transfers_.hold_until_idle(queue_.latest(),
                             std::shared_ptr<void>(nullptr, [over](void*) { over->set(); }));
  waits_.wait(lock, *over);
}

ArrayPtr DeviceLock::queue_upload(hlo::TypePtr type, std::vector<std::byte> elements) const {
  auto array = std::make_shared<Array>(std::move(type));
  const auto bytes = std::make_shared<const std::vector<std::byte>>(std::move(elements));
  device_.transfers_.queue_upload(array, bytes, nullptr);
  if (device_.repadder_.wants_host_copy(*array->type))
    device_.repadder_.keep_host_copy(array, bytes);
  recorder().note_upload(array->type->bytes());
  return array;
}

void DeviceLock::flush(Cut cut) {
  recorder().cut(cut);
  scheduler().hand_over(*this);
}

void DeviceLock::finish(Cut cut) {
  recorder().cut(cut);
  scheduler().wait_for(*this, queue().latest());
  launches().wait(*this, launches().latest());
}

bool DeviceLock::wait_for_buffer(Array& array, Cut cut) {
  const bool takes_cut = array.is_on_open_tape();
  if (takes_cut) recorder().cut(cut);
  // Another thread may queue a change of its padding meanwhile.
  while (!queue().is_past(array.job)) scheduler().wait_for(*this, array.job);
  if (takes_cut) scheduler().hand_over(*this);
  return takes_cut;
}

void DeviceLock::wait_for_elements(Array& array, Cut cut) {
  wait_for_buffer(array, cut);
  launches().wait(*this, array.launch);
  if (const auto arrival = array.arrival) waits().wait(*this, *arrival->done);
}

void DeviceLock::wait_for(Array& array, const ViewSpan& needed) {
  wait_for_elements(array, Cut::read);
  if (failures().has_failed(array)) {
    const Failures found = array.errors->failures_in(needed);
    if (std::ranges::any_of(found, [](const FailurePtr& one) { return !one->reported; })) recover();
    raise_failures(found);
  }
  require(array.buffer != nullptr, "this tensor's value was never computed");
}

void DeviceLock::recover() {
  finish(Cut::synchronize);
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
  if (&tape_ == &recorder().tape()) recorder().count_node(op, *fragment, weight);
  const Slot first = tape_.record(op, std::move(fragment), operands, words, precision);
  notify(&Listener::recorded, tape_, device().memory().allocated());
  return first;
}

}  // namespace systole::execute
