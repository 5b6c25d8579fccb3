#pragma once

#include <list>

#include "distributed/status.h"
#include "execute/device.h"

namespace systole::distributed {

// This rank's part in one collective.
struct CollectiveCall {
  CollectiveCall(std::shared_ptr<const Channel> channel, Arrival arrival, Duration timeout)
      : channel(std::move(channel)), arrival(std::move(arrival)), timeout(timeout) {}

  const std::shared_ptr<const Channel> channel;
  Arrival arrival;
  const Duration timeout;
  // Whether this rank keeps the result, and the user's thread that made the call.
  bool takes_result = false;
  trace::ThreadId thread = trace::kAnyThread;
  // Runs once, just before `done` is set, on any thread.
  std::function<void(const std::optional<Error>&)> on_done;
  // `error` is final once this is set.
  Signal done;
  std::optional<Error> error;
  // Likewise, for a roll call with a proposal.
  bool is_declined = false;
  // If it has gone through the host: by rank in the world, the number of that rank's last send to
  // this one before it.
  std::map<int64_t, int64_t> earlier_sends;
  // Likewise: the failures of this rank's input, and the highest of all the ranks' failure codes.
  trace::Failures input_failures;
  int32_t failure_code = 0;

  // Waits, and throws the error.
  void wait();
};
using CollectiveCallPtr = std::shared_ptr<CollectiveCall>;

// What the watchdog needs of c10d's Store. Any of these may throw, or block for long.
class KeyValueStore {
 public:
  virtual ~KeyValueStore() = default;
  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual bool has(const std::vector<std::string>& keys) = 0;
  virtual std::vector<std::string> get(const std::vector<std::string>& keys) = 0;
  virtual int64_t add(const std::string& key, int64_t amount) = 0;
  virtual void erase(const std::string& key) = 0;
};

// Ends each of a rank's collectives that cannot finish, and says why. A collective costs it no
// traffic: one thread posts the rank's status at intervals, and reads the others' only while
// something is stuck. Another keeps the deadlines, since the Store may be what is stuck.
class Watchdog : public std::enable_shared_from_this<Watchdog> {
 public:
  struct Setup {
    int rank, world_size;
    Duration timeout;
    // Whether the Store ends with the process of rank 0.
    bool store_on_rank_zero;
  };
  // It runs until `leave`.
  static std::shared_ptr<Watchdog> start(std::unique_ptr<KeyValueStore> store, const Setup& setup);

  // Makes the heartbeat fast enough for a group with this timeout.
  void quicken_for(Duration timeout);
  // The call is under way, and ends by `finish` or by a failure of its group.
  void watch(const CollectiveCallPtr& call);
  // It is on this device, and would block that for good.
  void watch(const CollectiveCallPtr& call, execute::Device& device);
  void finish(const CollectiveCallPtr& call);
  // The call ends by itself once all its members have come with the same one. A rendezvous
  // only prepares for the real call, which follows. One with a proposal also ends if it is
  // declined.
  void roll_call(const CollectiveCallPtr& call, bool is_rendezvous);
  // This rank will not come to that roll call. The others' ends with the error, and the group goes
  // on.
  void withdraw(const CollectiveCall& call, const Error& error);
  // The call cannot finish. It fails as soon as there has been time to find out who is at fault.
  void suspect(const CollectiveCallPtr& call, const std::string& symptom);

  void fail(const std::string& group, const std::string& message);
  // Likewise on a thread, for a caller that may hold a device's lock.
  void fail_soon(const std::string& group, const Error& cause);
  bool has_seen_graphs_differ();
  std::optional<std::string> failure(const std::string& group);
  // Waits until none of the group's calls is under way.
  void drain(const std::string& group);
  // With an exception, the calls that are under way fail. Without, it waits for them.
  void leave(const std::string& exception);

  // How many threads are in torch.compile's tracing, which the heartbeat counts as compiling.
  static inline std::atomic<int> tracing = 0;

 private:
  enum class Stage : uint8_t { running, to_announce, announced };
  struct Entry {
    CollectiveCallPtr call;
    Stage stage = Stage::running;
    bool is_rendezvous = false;
    execute::Device* device = nullptr;
    Clock::time_point start, deadline;
    std::string symptom;
  };

  Watchdog(std::unique_ptr<KeyValueStore> store, const Setup& setup);
  void enter(Entry entry);
  std::vector<Entry> entries();
  void keep_deadlines();
  void fail(const Entry& entry, const std::string& how, const Diagnosis& diagnosis);

  // In reporting.cpp.
  void report();
  void report_until_detached();
  void post_status();
  void answer_roll_calls();
  void take_survey();
  Clock::time_point next_survey();

  const Setup setup_;
  std::unique_ptr<KeyValueStore> store_;
  Signal detached_;

  std::mutex mutex_;
  std::condition_variable news_;
  bool has_news_ = false;
  std::list<Entry> entries_;
  // Its `waiting` has only the calls that have failed.
  Status status_;
  Survey survey_;
  // When the reporting thread last got an answer from the Store.
  Clock::time_point answered_ = Clock::now();
};

}  // namespace systole::distributed
