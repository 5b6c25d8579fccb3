// The watchdog's thread that talks to the Store.
#include <thread>

#include "distributed/watchdog.h"
#include "execute/runtime.h"

namespace systole::distributed {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMostArrivalsPosted = 256;
constexpr const char *kClosing = "closing", *kDetached = "detached";

std::string status_key(int64_t rank) { return concat("status/", rank); }

bool is_compiling() {
  execute::Runtime* runtime = execute::Runtime::if_open();
  return Watchdog::tracing > 0 || (runtime != nullptr && runtime->compiler().busy());
}

}  // namespace

void Watchdog::report() {
  std::string problem = "The store was closed by its host, rank 0";
  try {
    report_until_detached();
  } catch (const std::exception& error) {
    const std::string cause = error.what();
    problem = concat("The store is out of reach (", cause.substr(0, cause.find('\n')), ")",
                     setup_.store_on_rank_zero ? ". Its host is rank 0" : "");
  }
  store_ = nullptr;
  Lock lock(mutex_);
  survey_.store_problem = problem;
  detached_.set();
  news_.notify_all();
  // What is known of those who have left still ends a collective early.
  while (status_.activity != Status::Activity::left) {
    survey_.taken = Clock::now();
    news_.wait_for(lock, status_.tick);
  }
}

void Watchdog::report_until_detached() {
  const bool hosts_store = setup_.store_on_rank_zero && setup_.rank == 0;
  Clock::time_point next_beat;
  for (bool closing = false, left = false; !closing && !left;) {
    Lock lock(mutex_);
    Clock::time_point wake = next_beat;
    for (const Entry& entry : entries_) {
      if (entry.stage == Stage::running) continue;
      const Clock::time_point now = Clock::now();
      wake =
          std::min(wake, now + std::clamp<Clock::duration>((now - entry.start) / 8, 200us, 50ms));
    }
    news_.wait_until(lock, wake, [&] { return has_news_; });
    has_news_ = false;
    left = status_.activity == Status::Activity::left;
    const bool beats = left || Clock::now() >= next_beat || next_beat > Clock::now() + status_.tick;
    if (beats) next_beat = Clock::now() + status_.tick;
    const bool surveys = beats && Clock::now() >= next_survey();
    lock.unlock();

    if (beats) {
      post_status();
      closing = setup_.store_on_rank_zero && store_->has({kClosing});
    }
    answer_roll_calls();
    if (surveys || (closing && !left)) take_survey();
    lock.lock();
    answered_ = Clock::now();
  }
  if (!setup_.store_on_rank_zero) return;
  // The others read why rank 0 has left, and let go of the Store, before it ends.
  if (hosts_store) store_->set(kClosing, "");
  int64_t detached = store_->add(kDetached, 1);
  for (const auto end = Clock::now() + 2s;
       hosts_store && detached < setup_.world_size && Clock::now() < end;
       detached = store_->add(kDetached, 0))
    std::this_thread::sleep_for(5ms);
}

void Watchdog::post_status() {
  const bool compiling = is_compiling();
  Lock lock(mutex_);
  ++status_.beat;
  Status status = status_;
  for (const Entry& entry : entries_) {
    if (status.waiting.size() < kMostArrivalsPosted) status.waiting.push_back(entry.call->arrival);
  }
  lock.unlock();
  if (compiling && status.activity == Status::Activity::running)
    status.activity = Status::Activity::compiling;
  store_->set(status_key(setup_.rank), status.serialize());
}

// Each member counts itself in, and again once it has seen them all. The last one clears up.
void Watchdog::answer_roll_calls() {
  for (const Entry& entry : entries()) {
    if (entry.stage == Stage::running) continue;
    const std::string key = concat("roll/", entry.call->arrival.hash());
    const int64_t members = std::ssize(entry.call->channel->members);
    if (store_->add(key, entry.stage == Stage::to_announce ? 1 : 0) >= members) {
      if (store_->add(key, 1) == 2 * members) store_->erase(key);
      finish(entry.call);
      continue;
    }
    Lock lock(mutex_);
    const auto current = std::ranges::find(entries_, entry.call, &Entry::call);
    if (current == entries_.end()) continue;
    current->stage = Stage::announced;
    // The survey is older than the count, so no member that it shows has since answered in full.
    CollectiveCall& call = *entry.call;
    if (call.arrival.proposal == 0 || !is_declined(*call.channel, call.arrival, survey_)) continue;
    call.is_declined = status_.has_seen_graphs_differ = true;
    lock.unlock();
    finish(entry.call);
  }
}

// A long wait is surveyed ever more rarely, and again more often as its deadline nears.
Clock::time_point Watchdog::next_survey() {
  Clock::time_point next = Clock::time_point::max();
  for (const Entry& entry : entries_) {
    const Clock::time_point last = survey_.taken;
    next = std::min(next, last < entry.start ? entry.start + status_.tick
                                             : last + std::min((last - entry.start) / 4,
                                                               (entry.deadline - last) / 2));
  }
  return next;
}

void Watchdog::take_survey() {
  Lock lock(mutex_);
  Survey survey = survey_;
  lock.unlock();
  survey.peers.resize(setup_.world_size);
  Dims ranks;
  std::vector<std::string> keys;
  for (int rank = 0; rank < setup_.world_size; ++rank) {
    // Reading a key that is not there would block.
    if (!survey.peers[rank].status && !store_->has({status_key(rank)})) continue;
    ranks.push_back(rank);
    keys.push_back(status_key(rank));
  }
  const std::vector<std::string> texts = store_->get(keys);
  survey.taken = Clock::now();
  for (size_t i = 0; i < ranks.size(); ++i) {
    Survey::Peer& peer = survey.peers[ranks[i]];
    Status status = Status::parse(texts[i]);
    if (!peer.status || peer.status->beat != status.beat) peer.changed = survey.taken;
    peer.status = std::move(status);
  }
  lock.lock();
  survey_ = std::move(survey);
}

}  // namespace systole::distributed
