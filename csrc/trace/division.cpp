#include "trace/division.h"

#include <numeric>
#include <set>

namespace systole::trace {
namespace {

// A launch costs about as much as recording twenty nodes, and XLA cannot fuse across its edges. So
// a short period is taken several times over, and little is left as it is.
constexpr int64_t kLeastPeriod = 32, kLeastGroup = 96, kLeastRepeats = 3, kLeastSaving = 128;
// A chain of a few simple ops is quick to compile, and gains the most from fusing.
constexpr int64_t kLeastInstructions = 48, kLeastPlainGroup = 1200;
// A node this long is a compiled graph.
constexpr int64_t kLeastAlone = 1000;
// Fewer new tensors are no optimizer's state.
constexpr int64_t kLeastState = 8;
// So many nodes in a row identify a place in a period.
constexpr int64_t kNodesHashed = 4;

const Memos::Kind<Division> kDivisions(32 << 20, [](const Division& division) {
  int64_t nodes = 0;
  for (const Tape::Part& part : division.parts) nodes += std::ssize(part);
  return nodes * int64_t{sizeof(int64_t)};
});

int64_t length_of(const Node& node) {
  return std::ssize(node.fragment->function.body.instructions);
}
bool is_long(const Node& node) { return length_of(node) >= kLeastAlone; }

// The node that makes each slot.
Dims producers_of(const Tape& tape) {
  Dims producers;
  for (int64_t i = 0; const Node& node : tape.nodes())
    producers.insert(producers.end(), node.fragment->results.size(), i++);
  return producers;
}

// Which nodes make an optimizer's state from nothing. With those apart, its first step runs the
// same programs as the later ones.
std::vector<bool> new_state(const Tape& tape, const Dims& producers) {
  std::vector<bool> is_state(tape.nodes().size());
  for (const Node& node : tape.nodes()) {
    for (Slot slot : tape.operands(node)) {
      if (!node.list_call || slot < 0) continue;
      const Node& producer = tape.nodes()[producers[slot]];
      if (!producer.list_call && tape.operands(producer).empty()) is_state[producers[slot]] = true;
    }
  }
  if (std::ranges::count(is_state, true) < kLeastState) is_state.assign(is_state.size(), false);
  return is_state;
}

// An optimizer applies one op to all its tensors, then the next. This puts together the nodes that
// depend on each other, which makes it apply all its ops to one tensor, then the next. Its new
// state comes first.
Dims tensor_by_tensor(const Tape& tape, const Dims& producers, const std::vector<bool>& is_state) {
  const std::vector<Node>& nodes = tape.nodes();
  Dims order = range(std::ssize(nodes)), leaders = order;
  const auto leader = [&](int64_t node) {
    while (leaders[node] != node) node = leaders[node] = leaders[leaders[node]];
    return node;
  };
  int64_t run = 0;
  for (int64_t i = 0; i < std::ssize(nodes); ++i) {
    if (!nodes[i].list_call && !is_state[i]) run = i + 1;
    for (Slot slot : tape.operands(nodes[i])) {
      if (slot < 0 || producers[slot] < run || is_state[producers[slot]]) continue;
      const int64_t ours = leader(i), theirs = leader(producers[slot]);
      leaders[std::max(ours, theirs)] = std::min(ours, theirs);
    }
  }
  std::ranges::stable_sort(order, {},
                           [&](int64_t node) { return is_state[node] ? -1 : leader(node); });
  return order;
}

// `count` stretches of `length` nodes, all alike.
struct Repeats {
  int64_t begin = 0, length = 0, count = 0;

  int64_t end() const { return begin + length * count; }
  int64_t saving() const { return length * (count - 1); }
};

// Positions here are in `order`.
class Divider {
 public:
  explicit Divider(const Tape& tape) {
    const Dims producers = producers_of(tape);
    const std::vector<bool> is_state = new_state(tape, producers);
    state_count = std::ranges::count(is_state, true);
    order = tensor_by_tensor(tape, producers, is_state);
    const Dims positions = inverse_permutation(order);
    for (int64_t index : order) {
      const Node& node = tape.nodes()[index];
      for (Slot slot : tape.operands(node)) {
        if (slot < 0) continue;
        const Node& producer = tape.nodes()[producers[slot]];
        uses_.push_back({slot, positions[producers[slot]], std::ssize(symbols_),
                         producer.fragment->results[slot - producer.first_result]->bytes()});
      }
      symbols_.push_back(node.fragment->digest[0]);
      lengths_.push_back(length_of(node));
    }
  }

  // Adds to `cuts`, and returns the last repeats that it cut at the outermost level.
  Repeats divide(int64_t begin, int64_t end) {
    const Repeats repeats = best_repeats(begin, end);
    if (repeats.count == 0) return repeats;
    divide(begin, repeats.begin);
    for (int64_t cut = repeats.begin; cut <= repeats.end(); cut += repeats.length) {
      cuts.insert(cut);
      if (cut < repeats.end()) divide(cut, cut + repeats.length);
    }
    const Repeats later = divide(repeats.end(), end);
    return later.count > 0 ? later : repeats;
  }

  Dims order;
  int64_t state_count = 0;
  std::set<int64_t> cuts;

 private:
  struct Use {
    Slot slot;
    int64_t made, used, bytes;
  };

  size_t hash_at(int64_t position) const {
    return KeyHash()(std::span(symbols_).subspan(position, kNodesHashed));
  }

  // Whether the second period uses what the first makes.
  bool is_chain(int64_t begin, int64_t period) const {
    const auto from = [&](int64_t at) {
      return std::ranges::lower_bound(uses_, at, {}, &Use::used);
    };
    return std::any_of(from(begin + period), from(begin + 2 * period), [&](const Use& use) {
      return use.made >= begin && use.made < begin + period;
    });
  }

  int64_t group_length(int64_t begin, int64_t period) const {
    std::set<int64_t> seen;
    int64_t instructions = 0;
    for (int64_t i = begin; i < begin + period; ++i)
      instructions += seen.insert(symbols_[i]).second ? lengths_[i] : 0;
    const bool is_plain = instructions < kLeastInstructions && is_chain(begin, period);
    const int64_t least = is_plain                ? kLeastPlainGroup
                          : period < kLeastPeriod ? kLeastGroup
                                                  : period;
    return (least + period - 1) / period * period;
  }

  Repeats best_repeats(int64_t begin, int64_t end) const {
    std::unordered_map<size_t, int64_t> last_seen;
    std::set<int64_t> periods;
    for (int64_t i = begin; i + kNodesHashed <= end; ++i) {
      const int64_t before = std::exchange(last_seen.try_emplace(hash_at(i), i).first->second, i);
      if (before < i && (i - before) * kLeastRepeats <= end - begin) periods.insert(i - before);
    }
    Repeats best;
    int64_t best_period = 0, best_end = 0;
    for (int64_t period : periods) {
      for (int64_t first = begin, i = begin + period; i <= end; ++i) {
        if (i < end && symbols_[i] == symbols_[i - period]) continue;
        const int64_t length = i - first > kLeastSaving ? group_length(first, period) : period;
        const Repeats found{first, length, (i - first) / length};
        if (found.count >= kLeastRepeats &&
            found.saving() > std::max(best.saving(), kLeastSaving - 1)) {
          std::tie(best, best_period, best_end) = std::tuple(found, period, i);
        }
        first = i - period + 1;
      }
    }
    if (best.count == 0) return best;
    best.begin += narrowest(best.begin + best_period, best_period);
    best.count = (best_end - best.begin) / best.length;
    return best;
  }

  // The offset in a period that the fewest bytes cross on their way to a near use. It does not
  // depend on what surrounds the repeats, so every tape cuts the same layers in the same place.
  int64_t narrowest(int64_t begin, int64_t period) const {
    std::unordered_map<Slot, Use> last_uses;
    for (const Use& use : uses_) {
      if (use.used >= begin && use.made < begin + period && use.used - use.made <= period)
        last_uses[use.slot] = use;
    }
    Dims crossing(period + 1);
    for (const auto& [slot, use] : last_uses) {
      crossing[std::max<int64_t>(use.made + 1 - begin, 0)] += use.bytes;
      crossing[std::min(use.used + 1 - begin, period)] -= use.bytes;
    }
    std::partial_sum(crossing.begin(), crossing.end(), crossing.begin());
    return std::ranges::min(range(period), {}, [&](int64_t offset) {
      return std::pair(crossing[offset], hash_at(begin + offset));
    });
  }

  // What each node computes, and in how many instructions.
  Dims symbols_, lengths_;
  std::vector<Use> uses_;
};

Division divide(const Tape& tape, Cut cut) {
  const int64_t size = std::ssize(tape.nodes());
  Divider divider(tape);
  divider.divide(0, divider.state_count);
  divider.cuts.insert(divider.state_count);
  const Repeats last = divider.divide(divider.state_count, size);
  // The ops around a compiled graph may change, as a growing list of tokens does, and it should not
  // be compiled again with them. But a forward and its backward gain from sharing their layouts.
  for (int64_t i = 0; i < size && cut != Cut::backward; ++i) {
    if (is_long(tape.nodes()[divider.order[i]])) divider.cuts.insert({i, i + 1});
  }
  Division division;
  if (const int64_t open = last.end() - 2 * last.length;
      cut == Cut::full && last.count > 2 && size - open < std::max(size / 2, 3 * last.length)) {
    division.unfinished = true;
    divider.cuts.erase(divider.cuts.upper_bound(open), divider.cuts.end());
  }
  divider.cuts.erase(0);
  divider.cuts.insert(size);
  for (int64_t begin = 0; int64_t end : divider.cuts) {
    division.parts.emplace_back(divider.order.begin() + std::exchange(begin, end),
                                divider.order.begin() + end);
  }
  return division;
}

}  // namespace

std::shared_ptr<const Division> division_of(const Tape& tape, Cut cut, Memos& memos) {
  if (cut == Cut::op || tape.rendezvous() ||
      (std::ssize(tape.nodes()) <= kLeastSaving && std::ranges::none_of(tape.nodes(), is_long))) {
    return nullptr;
  }
  auto key = CacheKey::of(cut);
  tape.add_nodes_to(key);
  return memos.get(kDivisions, key, [&] { return std::make_shared<Division>(divide(tape, cut)); });
}

}  // namespace systole::trace
