#include "distributed/watchdog.h"

#include <iostream>
#include <thread>

namespace systole::distributed {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMostWithdrawalsPosted = 16;

// Enough heartbeats fit into a timeout to tell a dead rank from a late one.
Duration tick_for(Duration timeout) { return std::clamp<Duration>(timeout / 10, 20ms, 1s); }

void end(CollectiveCall& call, const std::optional<Error>& error) {
  call.error = error;
  if (call.on_done) std::exchange(call.on_done, nullptr)(error);
  call.done.set();
}

void give_up(execute::Device& device, const Error& error) {
  execute::DeviceLock(device).waits().give_up(error);
}

}  // namespace

void CollectiveCall::wait() {
  done.wait();
  if (error) throw Error(*error);
}

Watchdog::Watchdog(std::unique_ptr<KeyValueStore> store, const Setup& setup)
    : setup_(setup), store_(std::move(store)) {
  status_.tick = tick_for(setup.timeout);
}

std::shared_ptr<Watchdog> Watchdog::start(std::unique_ptr<KeyValueStore> store,
                                          const Setup& setup) {
  const std::shared_ptr<Watchdog> watchdog(new Watchdog(std::move(store), setup));
  watchdog->post_status();
  std::thread(&Watchdog::report, watchdog).detach();
  std::thread(&Watchdog::keep_deadlines, watchdog).detach();
  return watchdog;
}

void Watchdog::quicken_for(Duration timeout) {
  const Lock lock(mutex_);
  if (tick_for(timeout) >= status_.tick) return;
  status_.tick = tick_for(timeout);
  answered_ = Clock::now();
  has_news_ = true;
  news_.notify_all();
}

void Watchdog::watch(const CollectiveCallPtr& call) { enter({.call = call}); }

void Watchdog::watch(const CollectiveCallPtr& call, execute::Device& device) {
  enter({.call = call, .device = &device});
}

void Watchdog::roll_call(const CollectiveCallPtr& call, bool is_rendezvous) {
  enter({.call = call, .stage = Stage::to_announce, .is_rendezvous = is_rendezvous});
}

void Watchdog::enter(Entry entry) {
  CollectiveCall& call = *entry.call;
  quicken_for(call.timeout);
  entry.start = Clock::now();
  entry.deadline = entry.start + call.timeout;
  Lock lock(mutex_);
  // Nothing would keep its deadline.
  if (status_.activity == Status::Activity::left)
    status_.failures.emplace(call.channel->group, "tpu_dist: the process group has been destroyed");
  if (const auto failure = status_.failures.find(call.channel->group);
      failure != status_.failures.end()) {
    const Error error(ErrorKind::runtime, failure->second);
    lock.unlock();
    // Its caller may hold the device's lock.
    if (entry.device != nullptr)
      std::thread([device = entry.device, error] { give_up(*device, error); }).detach();
    return end(call, error);
  }
  const bool urgent = entry.stage != Stage::running;
  entries_.push_back(std::move(entry));
  if (!urgent) return;
  has_news_ = true;
  news_.notify_all();
}

void Watchdog::finish(const CollectiveCallPtr& call) {
  Lock lock(mutex_);
  const auto entry = std::ranges::find(entries_, call, &Entry::call);
  if (entry == entries_.end()) return;
  if (!entry->is_rendezvous) {
    int64_t& finished = status_.finished[call->arrival.channel];
    finished = std::max(finished, call->arrival.sequence);
  }
  entries_.erase(entry);
  lock.unlock();
  end(*call, std::nullopt);
}

void Watchdog::withdraw(const CollectiveCall& call, const Error& error) {
  const Lock lock(mutex_);
  std::vector<Withdrawal>& withdrawals = status_.withdrawals;
  if (withdrawals.size() == kMostWithdrawalsPosted) withdrawals.erase(withdrawals.begin());
  withdrawals.push_back({call.arrival.channel, call.arrival.sequence, error.kind(), error.what()});
}

void Watchdog::suspect(const CollectiveCallPtr& call, const std::string& symptom) {
  const Lock lock(mutex_);
  const auto entry = std::ranges::find(entries_, call, &Entry::call);
  if (entry == entries_.end()) return;
  entry->symptom = symptom;
  entry->deadline = std::min(entry->deadline, Clock::now() + 7 * status_.tick);
}

void Watchdog::fail(const std::string& group, const std::string& message) {
  std::list<Entry> ended;
  Lock lock(mutex_);
  if (!status_.failures.emplace(group, message).second) return;
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    const auto current = entry++;
    if (current->call->channel->group != group) continue;
    status_.waiting.push_back(current->call->arrival);
    ended.splice(ended.end(), entries_, current);
  }
  has_news_ = true;
  news_.notify_all();
  lock.unlock();
  const Error error(ErrorKind::runtime, message);
  for (const Entry& entry : ended) {
    if (entry.device != nullptr) give_up(*entry.device, error);
    end(*entry.call, error);
  }
}

void Watchdog::fail(const Entry& entry, const std::string& how, const Diagnosis& diagnosis) {
  const CollectiveCall& call = *entry.call;
  if (call.done.is_set()) return;
  std::string message =
      concat("tpu_dist: ", call.arrival.description, ", collective #", call.arrival.sequence, " ",
             call.channel->title, ", ", how, " on rank ", setup_.rank, ".", diagnosis.text);
  if (!entry.symptom.empty()) message += "\n  " + entry.symptom;
  // The program may be far from reading its result.
  std::cerr << message + "\n";
  fail(call.channel->group, message);
}

void Watchdog::fail_soon(const std::string& group, const Error& cause) {
  std::thread([self = shared_from_this(), group, message = std::string(cause.what())] {
    self->fail(group, message);
  }).detach();
}

bool Watchdog::has_seen_graphs_differ() {
  const Lock lock(mutex_);
  return status_.has_seen_graphs_differ;
}

std::optional<std::string> Watchdog::failure(const std::string& group) {
  const Lock lock(mutex_);
  const auto failure = status_.failures.find(group);
  return failure == status_.failures.end() ? std::nullopt : std::optional(failure->second);
}

std::vector<Watchdog::Entry> Watchdog::entries() {
  const Lock lock(mutex_);
  return {entries_.begin(), entries_.end()};
}

void Watchdog::drain(const std::string& group) {
  for (const Entry& entry : entries()) {
    if (entry.call->channel->group == group) entry.call->done.wait();
  }
}

void Watchdog::keep_deadlines() {
  Clock::time_point judged;
  for (Lock lock(mutex_); status_.activity != Status::Activity::left;) {
    const Clock::time_point asleep = Clock::now();
    const Duration tick = status_.tick;
    news_.wait_for(lock, tick / 4);
    const Clock::time_point now = Clock::now();
    // The time for which this process was suspended is not the others' fault.
    if (now - asleep > 2 * tick) {
      for (Entry& entry : entries_) entry.deadline += now - std::max(asleep, entry.start);
      answered_ = now;
    }
    const bool is_new = std::exchange(judged, survey_.taken) != survey_.taken;
    for (const Entry& entry : entries_) {
      const auto withdrawal =
          entry.is_rendezvous ? find_withdrawal(*entry.call->channel, entry.call->arrival, survey_)
                              : std::nullopt;
      if (withdrawal) {
        const CollectiveCallPtr call = entry.call;
        std::erase_if(entries_, [&](const Entry& other) { return other.call == call; });
        lock.unlock();
        end(*call, withdrawal);
        lock.lock();
        judged = {};
        break;
      }
      const bool late = now >= entry.deadline;
      // The others get two beats to show that they have come too.
      if (!late && !(is_new && survey_.taken >= entry.start + 2 * status_.tick)) continue;
      Survey survey = survey_;
      if (survey.store_problem.empty() && now - answered_ > 4 * status_.tick) {
        survey.store_problem =
            concat("The store has not answered for ", format_seconds(now - answered_),
                   setup_.store_on_rank_zero ? ". Its host is rank 0" : "");
      }
      const Diagnosis diagnosis =
          diagnose(*entry.call->channel, entry.call->arrival, setup_.rank, survey);
      if (!late && !diagnosis.hopeless) continue;
      const Entry stuck = entry;
      lock.unlock();
      fail(stuck,
           diagnosis.hopeless || !stuck.symptom.empty()
               ? "failed"
               : "timed out after " + format_seconds(stuck.call->timeout),
           diagnosis);
      lock.lock();
      judged = {};
      break;
    }
  }
}

void Watchdog::leave(const std::string& exception) {
  for (const Entry& entry : entries()) {
    if (!exception.empty()) fail(entry.call->channel->group, "it exited with " + exception);
    entry.call->done.wait();
  }
  Lock lock(mutex_);
  if (status_.activity == Status::Activity::left) return;
  status_.activity = Status::Activity::left;
  status_.exception = exception;
  has_news_ = true;
  news_.notify_all();
  news_.wait_for(lock, 5s, [&] { return detached_.is_set(); });
}

}  // namespace systole::distributed
