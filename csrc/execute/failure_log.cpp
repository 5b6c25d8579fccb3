#include "execute/failure_log.h"

#include "trace/relay.h"

namespace systole::execute {
namespace {

constexpr int64_t kMostUnreadPerThread = 64;
// Past these the oldest are forgotten. Their values still raise when they are read.
constexpr size_t kMostUnread = 4096, kMostFailedLaunches = 4096;

}  // namespace

FailurePtr FailureLog::add(const Error& error, ThreadId thread) {
  auto failure = std::make_shared<Failure>(error, thread);
  failure->reported = error.kind() == ErrorKind::out_of_memory && excused_.contains(thread);
  std::erase_if(unread_, [](const FailurePtr& old) { return old->reported.load(); });
  if (std::ssize(pending(thread)) < kMostUnreadPerThread) {
    if (unread_.size() == kMostUnread) unread_.erase(unread_.begin());
    unread_.push_back(failure);
  }
  return failure;
}

FailurePtr FailureLog::receive(FailureCode code, const std::string& collective, ThreadId thread) {
  for (const FailurePtr& failure : pending(thread)) {
    if (failure->code == code) return failure;
  }
  FailurePtr failure = add(describe(code, collective), thread);
  failure->code = code;
  return failure;
}

Failures FailureLog::unread(ThreadId thread) const {
  Failures found;
  for (const FailurePtr& failure : unread_) {
    if (!failure->reported && (failure->thread == thread || failure->thread == kAnyThread))
      found.push_back(failure);
  }
  return found;
}

Failures FailureLog::pending(ThreadId thread) const {
  Failures found = unread(thread);
  std::erase_if(found, [](const FailurePtr& failure) { return failure->overtaken; });
  return found;
}

void FailureLog::overtake(ThreadId thread) {
  for (const FailurePtr& failure : unread(thread)) failure->overtaken = true;
}

void FailureLog::excuse_memory(ThreadId thread, bool excused) {
  if (!excused) {
    excuse_count_ -= excused_.erase(thread);
    return;
  }
  if (excused_.insert(thread).second) ++excuse_count_;
  for (const FailurePtr& failure : unread(thread)) {
    if (failure->error.kind() == ErrorKind::out_of_memory) failure->reported = true;
  }
}

void FailureLog::note_failed_launch(LaunchId launch, LaunchId latest, const Error& error,
                                    const std::string& program, ThreadId thread) {
  if (launch <= last_follower_ && last_message_ == error.what())
    return note_failed_launch(launch, failed_launches_.rbegin()->second);
  const Error named(error.kind(), concat(error.what(), " (on tpu, in ", program, ")"));
  note_failed_launch(launch, failed_with(add(named, thread)));
  last_message_ = error.what();
  last_follower_ = latest;
}

void FailureLog::note_failed_launch(LaunchId launch, ErrorStatePtr inherited) {
  failed_launches_[launch] = std::move(inherited);
  if (failed_launches_.size() > kMostFailedLaunches)
    failed_launches_.erase(failed_launches_.begin());
}

ErrorStatePtr FailureLog::errors_of(LaunchId launch) const {
  const auto found = failed_launches_.find(launch);
  return found == failed_launches_.end() ? nullptr : found->second;
}

ErrorStatePtr FailureLog::errors_of(Arrival& arrival) {
  if (!arrival.errors && arrival.done->has_failed()) {
    const Error& error = *arrival.done->error;
    arrival.errors =
        failed_with(add({error.kind(), concat(error.what(), " (on tpu, in a copy to the device)")},
                        arrival.thread));
  }
  return arrival.errors;
}

void FailureLog::apply_to(Array& array) {
  if (array.arrival && array.arrival->done->is_set() && !array.arrival->done->error)
    array.arrival = nullptr;
  if (!array.arrival && failed_launches_.empty()) return;
  if (ErrorStatePtr errors = array.arrival ? errors_of(*array.arrival) : errors_of(array.launch)) {
    array.buffer = nullptr;
    array.errors = std::move(errors);
  }
}

bool FailureLog::has_failed(Array& array) {
  apply_to(array);
  return array.errors && array.errors->failed();
}

bool FailureLog::has_failed_input(const Tape& tape) {
  return std::ranges::any_of(tape.inputs(),
                             [&](const ArrayPtr& input) { return has_failed(*input); });
}

}  // namespace systole::execute
