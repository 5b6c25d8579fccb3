#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <optional>

#include "base/error.h"
#include "base/type.h"

// What ranks tell each other through the Store, and what one that is stuck concludes from it.
namespace systole::distributed {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::milliseconds;

// Collectives that some ranks all call in one order: a group's, or the sends from one to another.
struct Channel {
  std::string group;
  // Its name among all channels, and in messages.
  std::string key, title;
  // Their ranks in the world.
  Dims members;
  bool is_for_sends = false;
};
using ChannelPtr = std::shared_ptr<const Channel>;

// A rank's arrival at a collective.
struct Arrival {
  std::string channel;
  // From 1.
  int64_t sequence = 0;
  std::string description;
  // Of the program that it is part of; 0 while that is unknown.
  uint64_t fingerprint = 0;
  // Of a compiled graph that the rank offers to make it part of. It is bound to nothing yet.
  uint64_t proposal = 0;

  // Equal for the ranks' arrivals at one and the same collective.
  uint64_t hash() const;
};

// A rank's notice that it cannot run the program with this collective.
struct Withdrawal {
  std::string channel;
  int64_t sequence = 0;
  ErrorKind kind = ErrorKind::runtime;
  std::string cause;
};

struct Status {
  enum class Activity : uint8_t { running, compiling, left };

  // It goes up at least once a `tick`.
  int64_t beat = 0;
  Duration tick{};
  Activity activity = Activity::running;
  // Whether it has seen the ranks' compiled graphs differ, and so agrees on no more of them.
  bool has_seen_graphs_differ = false;
  // The exception with which it left, if any.
  std::string exception;
  // By channel, the latest collective that is over; by group, why it has failed.
  std::map<std::string, int64_t> finished;
  std::map<std::string, std::string> failures;
  std::vector<Arrival> waiting;
  // Only the latest.
  std::vector<Withdrawal> withdrawals;

  std::string serialize() const;
  static Status parse(const std::string& text);
};

// What this rank has last read of the others.
struct Survey {
  struct Peer {
    std::optional<Status> status;
    Clock::time_point changed;
  };

  // By rank in the world. Empty until something has been stuck.
  std::vector<Peer> peers;
  Clock::time_point taken;
  // Why it cannot be renewed, if it cannot.
  std::string store_problem;
};

struct Diagnosis {
  // Whether waiting any longer is of no use.
  bool hopeless = false;
  std::string text;
};

Diagnosis diagnose(const Channel& channel, const Arrival& mine, int rank, const Survey& survey);
// The error of a rank that has withdrawn from the collective, if one has.
std::optional<Error> find_withdrawal(const Channel& channel, const Arrival& mine,
                                     const Survey& survey);
// Whether some member has shown that it will not come with the same proposal.
bool is_declined(const Channel& channel, const Arrival& mine, const Survey& survey);

// "2.5 s"
std::string format_seconds(Clock::duration duration);

}  // namespace systole::distributed
