#include "distributed/status.h"

#include <algorithm>
#include <iomanip>

#include "base/cache_key.h"

namespace systole::distributed {
namespace {

constexpr size_t kMostSentences = 8, kLongestQuote = 400;

std::string shortened(const std::string& text) {
  if (text.size() <= kLongestQuote) return text;
  size_t end = kLongestQuote;
  // Not inside a character of UTF-8.
  while (end > 0 && (static_cast<unsigned char>(text[end]) & 0xc0) == 0x80) --end;
  return text.substr(0, end) + "...";
}

// "rank 3", or "ranks 1, 4-7"
std::string name_ranks(Dims ranks) {
  std::ranges::sort(ranks);
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0, end = 1; first < ranks.size(); first = end++) {
    while (end < ranks.size() && ranks[end] == ranks[end - 1] + 1) ++end;
    if (end - first < 4) end = first + 1;
    text += concat(first > 0 ? ", " : "", ranks[first]);
    if (end > first + 1) text += concat("-", ranks[end - 1]);
  }
  return text;
}

// Empty for a rank that is alive and well.
std::string trouble_of(const Survey::Peer& peer, const std::string& group, const Survey& survey) {
  if (!peer.status) return "never joined";
  const Status& status = *peer.status;
  if (const auto failure = status.failures.find(group); failure != status.failures.end())
    return concat("failed earlier (", shortened(failure->second), ")");
  if (!status.exception.empty()) return concat("exited with ", shortened(status.exception));
  if (status.activity == Status::Activity::left) return "exited, or destroyed the process group";
  if (survey.taken - peer.changed > 2 * status.tick)
    return "no heartbeat, so killed, stopped or cut off";
  if (status.activity == Status::Activity::compiling)
    return "still compiling, so a longer timeout may be all that is needed";
  return "";
}

std::string whereabouts(const Status& status) {
  if (status.waiting.empty()) return "alive, but in no collective";
  const Arrival& oldest = status.waiting.front();
  return concat("waiting in ", oldest.description, ", collective #", oldest.sequence, " of group ",
                oldest.channel);
}

const Arrival* counterpart(const Status& status, const Arrival& mine) {
  const auto found = std::ranges::find_if(status.waiting, [&](const Arrival& theirs) {
    return theirs.channel == mine.channel && theirs.sequence == mine.sequence;
  });
  return found == status.waiting.end() ? nullptr : &*found;
}

// Empty if the two can meet.
std::string difference(const Arrival& mine, const Arrival& theirs) {
  if (mine.proposal != 0 || theirs.proposal != 0) return "";
  if (theirs.description != mine.description) return "called " + theirs.description + " instead";
  if (mine.fingerprint == 0 || theirs.fingerprint == 0 || mine.fingerprint == theirs.fingerprint)
    return "";
  return "ran another program. Inside spmd_safe all ranks must run the same ops and keep the same "
         "results. If their compiled graphs agree at first and differ later, set "
         "TORCH_TPU_FUSE_COLLECTIVES=0";
}

}  // namespace

uint64_t Arrival::hash() const {
  const std::hash<std::string> of;
  return KeyHash()(
      CacheKey::of(of(channel), of(description), fingerprint, proposal, sequence).view());
}

std::string Status::serialize() const {
  std::ostringstream out;
  out << beat << ' ' << tick.count() << ' ' << static_cast<int>(activity) << ' '
      << has_seen_graphs_differ << ' ' << std::quoted(exception);
  for (const auto& [channel, sequence] : finished)
    out << "\nfinished " << std::quoted(channel) << ' ' << sequence;
  for (const auto& [group, failure] : failures)
    out << "\nfailed " << std::quoted(group) << ' ' << std::quoted(failure);
  for (const Arrival& arrival : waiting) {
    out << "\nwaiting " << std::quoted(arrival.channel) << ' ' << arrival.sequence << ' '
        << arrival.fingerprint << ' ' << arrival.proposal << ' '
        << std::quoted(arrival.description);
  }
  for (const auto& [channel, sequence, kind, cause] : withdrawals) {
    out << "\nwithdrew " << std::quoted(channel) << ' ' << sequence << ' ' << static_cast<int>(kind)
        << ' ' << std::quoted(shortened(cause));
  }
  return out.str();
}

Status Status::parse(const std::string& text) {
  std::istringstream in(text);
  Status status;
  int64_t tick = 0;
  int activity = 0;
  in >> status.beat >> tick >> activity >> status.has_seen_graphs_differ >>
      std::quoted(status.exception);
  status.tick = Duration(tick);
  status.activity = static_cast<Activity>(activity);
  for (std::string kind, name; in >> kind >> std::quoted(name);) {
    if (kind == "finished") {
      in >> status.finished[name];
    } else if (kind == "failed") {
      in >> std::quoted(status.failures[name]);
    } else if (kind == "withdrew") {
      Withdrawal& withdrawal = status.withdrawals.emplace_back(Withdrawal{name});
      int error_kind = 0;
      in >> withdrawal.sequence >> error_kind >> std::quoted(withdrawal.cause);
      withdrawal.kind = static_cast<ErrorKind>(error_kind);
    } else {
      Arrival& arrival = status.waiting.emplace_back(Arrival{name});
      in >> arrival.sequence >> arrival.fingerprint >> arrival.proposal >>
          std::quoted(arrival.description);
    }
  }
  return status;
}

Diagnosis diagnose(const Channel& channel, const Arrival& mine, int rank, const Survey& survey) {
  Diagnosis diagnosis;
  Dims absent, different;
  // A rank that came and then failed has mostly just seen the same sooner.
  std::map<std::string, Dims> findings, echoes;
  // Without the Store, all that is still true of a rank is that it has left.
  const bool current = survey.store_problem.empty();
  for (int other = 0; other < std::ssize(survey.peers); ++other) {
    const Survey::Peer& peer = survey.peers[other];
    const Status status = peer.status.value_or(Status{});
    const bool left = status.activity == Status::Activity::left;
    if (other == rank || !(current || left)) continue;
    const bool gone = left || status.failures.contains(channel.group);
    const auto finished = status.finished.find(channel.key);
    const bool needed = contains(channel.members, other) &&
                        (finished == status.finished.end() || finished->second < mine.sequence);
    const Arrival* theirs = needed ? counterpart(status, mine) : nullptr;
    std::string finding = theirs != nullptr ? difference(mine, *theirs) : "";
    diagnosis.hopeless = diagnosis.hopeless || !finding.empty() || (needed && gone);
    if (!finding.empty()) {
      different.push_back(other);
    } else if (needed && theirs == nullptr) {
      absent.push_back(other);
      finding = trouble_of(peer, channel.group, survey);
      if (finding.empty()) finding = whereabouts(status);
    } else if (theirs != nullptr && status.failures.contains(channel.group)) {
      echoes[trouble_of(peer, channel.group, survey)].push_back(other);
    } else if (peer.status) {
      // Whoever is missing here may be waiting for this one.
      finding = trouble_of(peer, channel.group, survey);
    }
    if (!finding.empty()) findings[finding].push_back(other);
  }

  std::string& text = diagnosis.text;
  if (!different.empty()) text += concat(" It does not match that of ", name_ranks(different), ".");
  if (!absent.empty()) text += concat(" Did not arrive: ", name_ranks(absent), ".");
  if (text.empty() && current && !survey.peers.empty()) text = " Every rank arrived.";
  size_t sentences = 0;
  for (const auto& [finding, ranks] : findings.empty() ? echoes : findings) {
    if (++sentences <= kMostSentences) text += concat("\n  ", name_ranks(ranks), ": ", finding);
  }
  if (!current) text += "\n  " + survey.store_problem;
  return diagnosis;
}

std::optional<Error> find_withdrawal(const Channel& channel, const Arrival& mine,
                                     const Survey& survey) {
  for (int64_t rank : channel.members) {
    if (rank >= std::ssize(survey.peers)) continue;
    const std::optional<Status>& status = survey.peers[rank].status;
    if (!status) continue;
    for (const Withdrawal& withdrawal : status->withdrawals) {
      if (withdrawal.channel == mine.channel && withdrawal.sequence == mine.sequence) {
        return Error(withdrawal.kind,
                     concat("tpu_dist: the program with ", mine.description,
                            " could not run on rank ", rank, ": ", withdrawal.cause));
      }
    }
  }
  return std::nullopt;
}

bool is_declined(const Channel& channel, const Arrival& mine, const Survey& survey) {
  return std::ranges::any_of(channel.members, [&](int64_t rank) {
    if (rank >= std::ssize(survey.peers)) return false;
    const std::optional<Status>& status = survey.peers[rank].status;
    if (!status) return false;
    const Arrival* theirs = counterpart(*status, mine);
    return status->has_seen_graphs_differ || (theirs != nullptr && theirs->hash() != mine.hash());
  });
}

std::string format_seconds(Clock::duration duration) {
  return concat(std::fixed, std::setprecision(1), std::chrono::duration<double>(duration).count(),
                " s");
}

}  // namespace systole::distributed
