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
  if (launch <= last_follower_ && last_message_ == error.what()) {
    failed_launches_.emplace(launch, failed_launches_.rbegin()->second);
  } else {
    failed_launches_[launch] = failed_with(
        add({error.kind(), concat(error.what(), " (on tpu, in ", program, ")")}, thread));
    last_message_ = error.what();
    last_follower_ = latest;
  }
  if (failed_launches_.size() > kMostFailedLaunches)
    failed_launches_.erase(failed_launches_.begin());
}

void FailureLog::apply_failed_launch(Array& array) const {
  if (const auto found = failed_launches_.find(array.launch); found != failed_launches_.end()) {
    array.buffer = {};
    array.errors = found->second;
  }
}

bool FailureLog::has_failed(Array& array) const {
  apply_failed_launch(array);
  return array.errors && array.errors->failed();
}

bool FailureLog::has_failed_input(const Tape& tape) const {
  return std::ranges::any_of(tape.inputs(),
                             [&](const ArrayPtr& input) { return has_failed(*input); });
}

}  // namespace systole::execute
