#include "trace/division.h"

#include <map>
#include <numeric>
#include <set>

namespace systole::trace {
namespace {

// A launch costs about as much as recording twenty nodes, and XLA cannot fuse across its edges. So
// a short period is taken several times over, and little is left as it is.
constexpr int64_t kLeastGroup = 32, kLeastRepeats = 3, kLeastSaving = 80;
// A period of so many nodes and instructions is slow enough to compile to stand alone.
constexpr int64_t kLeastLonePeriod = 16, kLeastLoneInstructions = 96;
// XLA compiles the equal loops of an optimizer's tensors once, so only many of them are divided.
constexpr int64_t kLeastOptimizerGroup = 64, kLeastOptimizerSaving = 192;
// A chain of a few simple ops is quick to compile, and gains the most from fusing.
constexpr int64_t kLeastInstructions = 48, kLeastPlainGroup = 384;
// The periods that fill no group go into groups this many times smaller, so that their number
// leads to few programs.
constexpr int64_t kSmallerGroups = 8;
// No program has more instructions, unless one node has.
constexpr int64_t kMostInstructions = 20'000;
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

int64_t hash_of(KeyView numbers) { return static_cast<int64_t>(KeyHash()(numbers)); }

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
//
// Kinds of tensors that are equally frequent take turns. Whatever order a model has them in, they
// then repeat, and each kind is compiled once.
Dims tensor_by_tensor(const Tape& tape, const Dims& producers, const std::vector<bool>& is_state) {
  const std::vector<Node>& nodes = tape.nodes();
  Dims order = range(std::ssize(nodes)), leaders = order;
  const auto leader = [&](int64_t node) {
    while (leaders[node] != node) node = leaders[node] = leaders[leaders[node]];
    return node;
  };
  if (std::ranges::none_of(nodes, [](const Node& node) { return bool{node.list_call}; }))
    return order;
  int64_t run = 0;
  Dims runs, kinds(nodes.size());
  for (int64_t i = 0; i < std::ssize(nodes); ++i) {
    if (!nodes[i].list_call && !is_state[i]) run = i + 1;
    runs.push_back(std::min(run, i));
    for (Slot slot : tape.operands(nodes[i])) {
      if (slot < 0 || producers[slot] < run || is_state[producers[slot]]) continue;
      const int64_t ours = leader(i), theirs = leader(producers[slot]);
      leaders[std::max(ours, theirs)] = std::min(ours, theirs);
    }
  }
  for (int64_t i : order)
    kinds[leader(i)] = hash_of(std::array{kinds[leader(i)], nodes[i].fragment->digest[0]});
  // By run and kind: how many tensors there are, and the first.
  std::map<std::pair<int64_t, int64_t>, std::pair<int64_t, int64_t>> tensors;
  Dims turns(nodes.size());
  for (int64_t i : order) {
    if (leader(i) == i)
      turns[i] = tensors.try_emplace({runs[i], kinds[i]}, 0, i).first->second.first++;
  }
  std::vector<std::array<int64_t, 4>> places;
  for (int64_t i : order) {
    const int64_t own = leader(i);
    const auto [count, first] = tensors.at({runs[own], kinds[own]});
    places.push_back({is_state[i] ? -1 : runs[own], count, turns[own], first});
  }
  std::ranges::stable_sort(order, {}, [&](int64_t node) { return places[node]; });
  return order;
}

// `count` groups of `length` nodes, all alike, and then `more` periods that fill no group.
struct Repeats {
  int64_t begin = 0, length = 0, count = 0;
  int64_t period = 0, more = 0;

  int64_t end() const { return begin + length * count; }
  int64_t saving() const { return length * (count - 1); }
  void fill_up_to(int64_t limit) {
    count = (limit - begin) / length;
    more = (limit - end()) / period;
  }
};

// Positions here are in `order`.
class Divider {
 public:
  Divider(const Tape& tape, Cut cut) : cut_(cut) {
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
      is_optimizers_.push_back(node.list_call || is_state[index]);
      is_simple_.push_back(!node.view && node.fragment->results.size() == 1 &&
                           !tape.is_wanted(node.first_result));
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
    int64_t at = repeats.end();
    for (int64_t periods = repeats.length / repeats.period, left = repeats.more; left > 0;) {
      periods = std::max<int64_t>(periods / kSmallerGroups, 1);
      for (; left >= periods; left -= periods) cuts.insert(at += periods * repeats.period);
    }
    const Repeats later = divide(at, end);
    return later.count > 0 ? later : repeats;
  }

  // Cuts a stretch that is too long in its middle half, where the fewest bytes cross.
  void shorten(int64_t begin, int64_t end) {
    if (end - begin < 2 ||
        std::reduce(lengths_.begin() + begin, lengths_.begin() + end) <= kMostInstructions)
      return;
    const int64_t margin = std::max<int64_t>((end - begin) / 4, 1);
    const Dims crossing = bytes_crossing(begin + margin, end - begin - 2 * margin + 1);
    const int64_t cut = begin + margin + (std::ranges::min_element(crossing) - crossing.begin());
    cuts.insert(cut);
    shorten(begin, cut);
    shorten(cut, end);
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

  // Whether the period hands one value to the next, and keeps nothing.
  bool is_plain_chain(int64_t begin, int64_t period) const {
    if (!std::all_of(is_simple_.begin() + begin, is_simple_.begin() + begin + period,
                     std::identity()))
      return false;
    bool is_chain = false;
    for (const Use& use : uses_) {
      if (use.made < begin || use.made >= begin + period || use.used < begin + period) continue;
      if (use.used >= begin + 2 * period) return false;
      is_chain = true;
    }
    return is_chain;
  }

  int64_t group_length(int64_t begin, int64_t period) const {
    std::set<int64_t> seen;
    int64_t instructions = 0;
    for (int64_t i = begin; i < begin + period; ++i)
      instructions += seen.insert(symbols_[i]).second ? lengths_[i] : 0;
    if (!is_optimizers_[begin] && period >= kLeastLonePeriod &&
        instructions >= kLeastLoneInstructions)
      return period;
    const bool is_plain = instructions < kLeastInstructions && is_plain_chain(begin, period);
    const int64_t least = is_optimizers_[begin] ? kLeastOptimizerGroup
                          : is_plain            ? kLeastPlainGroup
                                                : kLeastGroup;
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
    int64_t best_end = 0;
    for (int64_t period : periods) {
      for (int64_t first = begin, i = begin + period; i <= end; ++i) {
        if (i < end && symbols_[i] == symbols_[i - period]) continue;
        const int64_t length = i - first >= std::max(kLeastSaving, kLeastRepeats * period)
                                   ? group_length(first, period)
                                   : period;
        const Repeats found{first, length, (i - first) / length, period};
        if (found.count >= kLeastRepeats && found.saving() > best.saving() &&
            found.saving() >= (is_optimizers_[first] ? kLeastOptimizerSaving : kLeastSaving)) {
          std::tie(best, best_end) = std::tuple(found, i);
        }
        first = i - period + 1;
      }
    }
    if (best.count == 0) return best;
    best.begin +=
        best_offset(best.begin + best.period, best.period, (best_end - best.begin) % best.period);
    best.fill_up_to(best_end);
    // An optimizer's tensors are as many at each step.
    if (is_optimizers_[best.begin]) best.more = 0;
    return best;
  }

  // The offset in a period that the fewest bytes cross. Among equals it is no more than `slack`, if
  // it can be, so that no repeat is lost. A full tape starts anywhere in a loop, and so goes by the
  // period alone.
  int64_t best_offset(int64_t begin, int64_t period, int64_t slack) const {
    const Dims crossing = bytes_crossing(begin, period);
    return std::ranges::min(range(period), {}, [&](int64_t offset) {
      return std::tuple(crossing[offset], cut_ != Cut::full && offset > slack,
                        hash_at(begin + offset));
    });
  }

  // For each of `period` places: the bytes that cross it on their way to a use at most that far
  // off.
  Dims bytes_crossing(int64_t begin, int64_t period) const {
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
    crossing.pop_back();
    return crossing;
  }

  const Cut cut_;
  // What each node computes, and in how many instructions.
  Dims symbols_, lengths_;
  // Whether it has one result, which is no view and which no tensor keeps.
  std::vector<bool> is_simple_;
  std::vector<bool> is_optimizers_;
  std::vector<Use> uses_;
};

Division divide(const Tape& tape, Cut cut) {
  const int64_t size = std::ssize(tape.nodes());
  Divider divider(tape, cut);
  divider.divide(0, divider.state_count);
  divider.cuts.insert(divider.state_count);
  const Repeats last = divider.divide(divider.state_count, size);
  // The ops around a compiled graph may change, as a growing list of tokens does, and it should not
  // be compiled again with them. But a forward and its backward gain from sharing their layouts,
  // and collectives from overlapping with it.
  const bool isolates_graphs = cut != Cut::forward && cut != Cut::backward && !tape.rendezvous();
  for (int64_t i = 0; i < size && isolates_graphs; ++i) {
    if (is_long(tape.nodes()[divider.order[i]])) divider.cuts.insert({i, i + 1});
  }
  Division division;
  if (const int64_t open = last.end() - 2 * last.length;
      cut == Cut::full && last.count > 2 && size - open < std::max(size / 2, 3 * last.length)) {
    division.unfinished = true;
    divider.cuts.erase(divider.cuts.upper_bound(open), divider.cuts.end());
  }
  if (cut == Cut::forward) division.unfinished = last.count > 0;
  divider.cuts.insert(size);
  for (int64_t begin = 0; int64_t end : std::set(divider.cuts)) {
    if (end < size || !division.unfinished) divider.shorten(begin, end);
    begin = end;
  }
  divider.cuts.erase(0);
  for (int64_t begin = 0; int64_t end : divider.cuts) {
    division.parts.emplace_back(divider.order.begin() + std::exchange(begin, end),
                                divider.order.begin() + end);
  }
  return division;
}

}  // namespace

std::shared_ptr<const Division> division_of(const Tape& tape, Cut cut, Memos& memos) {
  if (keeps_whole(cut) || tape.is_settled()) return nullptr;
  if (std::ssize(tape.nodes()) <= kLeastSaving) {
    int64_t instructions = 0;
    for (const Node& node : tape.nodes()) instructions += length_of(node);
    if (instructions < kLeastAlone) return nullptr;
  }
  auto key = CacheKey::of(cut);
  tape.add_nodes_to(key);
  for (Slot slot = 0; slot < static_cast<Slot>(tape.slot_count()); ++slot) {
    if (tape.is_wanted(slot)) key.add(slot);
  }
  return memos.get(kDivisions, key, [&] { return std::make_shared<Division>(divide(tape, cut)); });
}

}  // namespace systole::trace
