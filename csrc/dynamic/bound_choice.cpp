#include "dynamic/bound_choice.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "padding/bounds.h"

namespace systole::dynamic {
namespace {

using padding::kFixed;

// Calls back with each dimension of an input that is padded now and varies on this tape.
template <class Visit>
void for_each_padded_dim(const Tape& tape, const std::vector<Place>& places,
                         const VaryingSizes& sizes, const Visit& visit) {
  for (size_t i = 0; i < places.size(); ++i) {
    const Array& input = *tape.inputs()[i];
    if (!input.layout) continue;
    for (int64_t dim = 0; const padding::Axis& axis : input.layout->axes) {
      const padding::Symbol symbol = sizes.symbol_at(places[i] + dim++);
      if (symbol != kFixed && padding::varies(axis)) visit(input, symbol, axis);
    }
  }
}

template <class Visit>
void for_each_clued_symbol(const Clues& clues, const VaryingSizes& sizes, const Visit& visit) {
  for (const Clue& clue : clues) {
    if (clue.place) {
      const padding::Symbol symbol = sizes.symbol_at(*clue.place);
      if (symbol != kFixed) visit(clue, symbol);
      continue;
    }
    for (padding::Symbol symbol = 0; symbol < std::ssize(sizes.all()); ++symbol) {
      if (sizes.all()[symbol].value == clue.size) visit(clue, symbol);
    }
  }
}

}  // namespace

BoundChoice::BoundChoice(const Tape& tape, const std::vector<Place>& input_places, Family& family,
                         const Clues& clues, bool follows_inputs)
    : tape_(tape),
      sizes_(family.sizes()),
      history_(family.history),
      group_of_(sizes_.all().size()),
      inherited_(sizes_.all().size()) {
  Dims exact;
  for (const VaryingSizes::Size& size : sizes_.all()) {
    exact.push_back(size.value);
    factors_.push_back(size.factors);
  }
  varying_bytes_ = work_at(exact).bytes;
  keep_factors_of_inputs(input_places);
  // A size with a bound of the user's has that, and not the product of its factors' bounds.
  for_each_clued_symbol(clues, sizes_, [&](const Clue& clue, Symbol symbol) {
    if (clue.source != Clue::Source::marked_with_bound) return;
    factors_[symbol].clear();
    inherited_[symbol].clear();
  });
  form_groups();
  read_clues(clues);
  read_inputs(input_places);
  if (groups_.size() > history_.least_for_groups) {
    history_.least = least_bound();
    history_.least_for_groups = groups_.size();
  }
  if (follows_inputs) follow_inputs(input_places);
  choose();
}

// To close the gaps in a flattened input would take a gather at every step.
void BoundChoice::keep_factors_of_inputs(const std::vector<Place>& places) {
  for_each_padded_dim(tape_, places, sizes_,
                      [&](const Array&, Symbol symbol, const padding::Axis& axis) {
                        if (axis.size() > 1 && factors_[symbol].empty()) inherited_[symbol] = axis;
                      });
}

void BoundChoice::form_groups() {
  const std::vector<VaryingSizes::Size>& sizes = sizes_.all();
  Dims order = range(std::ssize(sizes));
  std::ranges::sort(order, {},
                    [&](int64_t i) { return std::pair(sizes[i].motion, sizes[i].value); });
  for (int64_t symbol : order) {
    const VaryingSizes::Size& size = sizes[symbol];
    if (size.value == 0 || !factors_[symbol].empty() || !inherited_[symbol].empty()) continue;
    if (groups_.empty() || sizes[groups_.back().symbols[0]].motion != size.motion ||
        size.value > groups_.back().largest + kNearSizes)
      groups_.emplace_back();
    Group& group = groups_.back();
    group.symbols.push_back(static_cast<Symbol>(symbol));
    group.largest = size.value;
    group.peak = std::max(group.peak, size.peak);
    group.is_capped = group.is_capped && size.has_peak_returned;
  }
  for (Group& group : groups_) {
    for (Symbol symbol : group.symbols) group_of_[symbol] = &group;
  }
}

void BoundChoice::read_clues(const Clues& clues) {
  for_each_clued_symbol(clues, sizes_, [&](const Clue& clue, Symbol symbol) {
    Group* group = group_of_[symbol];
    if (group == nullptr) return;
    if (clue.source != Clue::Source::marked_with_bound) {
      group->elsewhere = std::max(group->elsewhere, clue.bound);
    } else if (clue.bound >= group->largest) {
      group->fixed_bound = std::max(group->fixed_bound, clue.bound);
      group->is_given = has_given_ = true;
    }
  });
}

void BoundChoice::read_inputs(const std::vector<Place>& places) {
  for (size_t i = 0; i < places.size(); ++i) {
    const Type& type = *tape_.inputs()[i]->type;
    Symbol last = kFixed;
    bool varies = false;
    for (int64_t dim = 0; dim < std::ssize(type.dims); ++dim) {
      last = sizes_.symbol_at(places[i] + dim);
      varies = varies || last != kFixed;
    }
    if (!varies) fixed_bytes_ += static_cast<double>(type.bytes());
    if (last != kFixed && group_of_[last] != nullptr && type.dims.size() > 1 &&
        type.dims.back() >= kLeastShortRow && type.dims.back() <= kMostShortRow)
      group_of_[last]->is_short_row = true;
  }
}

void BoundChoice::follow_inputs(const std::vector<Place>& places) {
  // By group and bound, the bytes of the inputs that another bound would have to copy.
  std::vector<std::map<int64_t, double>> offers(groups_.size());
  const auto offer = [&](const Array& input, Symbol symbol, const padding::Factor& factor) {
    const Group* group = symbol == kFixed ? nullptr : group_of_[symbol];
    if (group != nullptr && factor.size == sizes_.all()[symbol].value &&
        factor.bound >= group->largest)
      offers[group - groups_.data()][factor.bound] +=
          static_cast<double>(input.layout->stored.bytes());
  };
  for_each_padded_dim(tape_, places, sizes_,
                      [&](const Array& input, Symbol symbol, const padding::Axis& axis) {
                        if (!input.is_computed) return;
                        if (axis.size() == 1) offer(input, symbol, axis[0]);
                        for (const padding::Extent& extent : factors_[symbol]) {
                          for (const padding::Factor& factor : axis) {
                            if (factor.varies) offer(input, extent.symbol, factor);
                          }
                        }
                      });
  for (size_t i = 0; i < groups_.size(); ++i) {
    if (offers[i].empty() || groups_[i].is_given) continue;
    const auto [bound, bytes] =
        *std::ranges::max_element(offers[i], {}, [](const auto& entry) { return entry.second; });
    const double own = cost_at(rounded(0));
    groups_[i].fixed_bound = bound;
    if (cost_at(rounded(0)) - own > kWorkPerCopiedByte * bytes) groups_[i].fixed_bound = 0;
  }
}

void BoundChoice::choose() {
  closest_ = rounded(0);
  const Dims* best = nullptr;
  double lowest = 0;
  for (const Dims& bounds : history_.programs) {
    if (!has_room(bounds)) continue;
    const double cost = cost_at(bounds);
    if (best == nullptr || cost < lowest) std::tie(best, lowest) = std::pair(&bounds, cost);
  }
  if (best == nullptr) {
    chosen_ = roomy();
  } else {
    const Dims* smaller = repaying_bounds(*best);
    chosen_ = smaller != nullptr ? *smaller : *best;
  }
}

template <class BoundOf>
Dims BoundChoice::bounds_by_group(const BoundOf& bound_of) const {
  Dims bounds(group_of_.size());
  for (const Group& group : groups_) {
    const int64_t bound = group.fixed_bound != 0 ? group.fixed_bound : bound_of(group);
    for (Symbol symbol : group.symbols) bounds[symbol] = bound;
  }
  return bounds;
}

// Padding is cheap for as long as it adds less work than reading the weights does.
int64_t BoundChoice::least_bound() const {
  int64_t least = kCoarseBound;
  while (least > padding::bound_from(0) &&
         work_at(bounds_by_group([&](const Group&) { return least; })).bytes > fixed_bytes_)
    least = padding::bound_below(least - 1);
  return least;
}

// The bounds for so many times the sizes' peaks, or with 0, for their present values.
Dims BoundChoice::rounded(double headroom) const {
  return bounds_by_group([&](const Group& group) {
    const double times = group.is_capped ? std::min(headroom, 1.0) : headroom;
    const int64_t size =
        std::max({group.largest, static_cast<int64_t>(times * static_cast<double>(group.peak)),
                  headroom > 0 ? group.elsewhere : 0, history_.least,
                  group.is_short_row ? kShortRowBound : 0});
    return padding::bound_from(history_.least == kCoarseBound
                                   ? (size + kCoarseBound - 1) / kCoarseBound * kCoarseBound
                                   : size);
  });
}

// Sizes that vary by themselves would each pass their bounds at another step. Those that trade off,
// as a batch and its length do under a budget of tokens, would be huge with both at their peaks.
Dims BoundChoice::roomy() const {
  // Closer bounds would take another program for each kind of op, and might serve this tape alone.
  if (history_.is_irregular) return rounded(1);
  double largest = work_at(closest_).bytes;
  for (const Dims& bounds : history_.programs) largest = std::max(largest, work_at(bounds).bytes);
  const bool keeps_growing = groups_.size() >= kLeastSizesForHeadroom &&
                             history_.programs.size() >= kLeastProgramsForHeadroom;
  for (const double headroom : {1.5, 1.25, 1.0}) {
    if (headroom > 1 && !keeps_growing) continue;
    Dims bounds = rounded(headroom);
    if (work_at(bounds).bytes <= fixed_bytes_ + kMostGrowth * largest) return bounds;
  }
  return closest_;
}

bool BoundChoice::has_room(const Dims& bounds) const {
  return std::ranges::all_of(groups_, [&](const Group& group) {
    return std::ranges::all_of(group.symbols, [&](Symbol symbol) {
      return group.fixed_bound != 0 ? bounds[symbol] == group.fixed_bound
                                    : bounds[symbol] >= group.largest;
    });
  });
}

// Null unless smaller bounds would by now have repaid their compile.
const Dims* BoundChoice::repaying_bounds(const Dims& serving) {
  const double cost = cost_at(serving), least_cost = cost_at(closest_);
  if (cost <= least_cost) return nullptr;
  if (history_.wishes.size() >= kMostEntries) history_.wishes.clear();
  // With many sizes, the closest bounds hardly ever come again, but those that cover them do.
  for (BoundHistory::Wish* wish :
       {&history_.wishes_by_octave[std::ilogb(least_cost + 1)], &history_.wishes[closest_]}) {
    wish->bounds.resize(closest_.size());
    for (size_t i = 0; i < closest_.size(); ++i)
      wish->bounds[i] = std::max(wish->bounds[i], closest_[i]);
    if (!has_room(wish->bounds)) *wish = {closest_};
    wish->saving += std::max(cost - cost_at(wish->bounds), 0.0);
    if (wish->saving < kWorkPerCompile || wish->saving < compile_cost()) continue;
    wish->saving = 0;
    return &wish->bounds;
  }
  return nullptr;
}

// What repeats on a tape is compiled once.
double BoundChoice::compile_cost() const {
  std::set<int64_t> seen;
  size_t instructions = 0;
  for (const Node& node : tape_.nodes()) {
    if (seen.insert(node.fragment->digest[0]).second)
      instructions += node.fragment->function.types.size();
  }
  return kWorkPerCompile + kWorkPerInstructionCompiled * static_cast<double>(instructions);
}

int64_t BoundChoice::padded_size(const Dims& bounds, Symbol symbol) const {
  if (!inherited_[symbol].empty()) return padding::bound_of(inherited_[symbol]);
  if (factors_[symbol].empty()) return bounds[symbol];
  int64_t total = 1;
  for (const padding::Extent& factor : factors_[symbol]) {
    // A bound of the user's may be absurd.
    if (__builtin_mul_overflow(
            total, factor.symbol == kFixed ? factor.size : padded_size(bounds, factor.symbol),
            &total))
      return INT64_MAX;
  }
  return total;
}

padding::Work BoundChoice::work_at(const Dims& bounds) const {
  padding::Work total;
  for (const auto& [symbols, each] : sizes_.work()) {
    double count = 1;
    for (Symbol symbol : symbols) count *= static_cast<double>(padded_size(bounds, symbol));
    total = {total.bytes + count * each.bytes, total.flops + count * each.flops};
  }
  return total;
}

double BoundChoice::cost_at(const Dims& bounds) const {
  const padding::Work work = work_at(bounds);
  return work.bytes + work.flops / kFlopsPerByte;
}

bool BoundChoice::exceeds(double bytes, double times) const {
  return !has_given_ && bytes > times * (fixed_bytes_ + varying_bytes_);
}

bool BoundChoice::is_loose(double bytes) const {
  return exceeds(bytes, chosen_ == closest_ ? kUsualWaste : kMostWaste);
}

bool BoundChoice::tighten() {
  if (chosen_ == closest_) {
    if (history_.least <= padding::bound_from(0)) return false;
    history_.least = padding::bound_below(history_.least - 1);
    closest_ = rounded(0);
  }
  chosen_ = closest_;
  return true;
}

void BoundChoice::commit() {
  std::vector<Dims>& programs = history_.programs;
  if (std::ranges::count(programs, chosen_) > 0) return;
  if (programs.size() == kMostPrograms) programs.erase(programs.begin());
  programs.push_back(chosen_);
  // The new program may serve the tapes that wished for another.
  history_.wishes_by_octave.clear();
}

padding::Axis BoundChoice::axis(Symbol symbol) const {
  const VaryingSizes::Size& size = sizes_.all()[symbol];
  if (size.value == 0) return padding::exact(0);
  if (!inherited_[symbol].empty()) return inherited_[symbol];
  if (factors_[symbol].empty())
    return {{size.value, chosen_[symbol], true, group_of_[symbol]->is_given}};
  padding::Axes parts;
  for (const padding::Extent& factor : factors_[symbol])
    parts.push_back(factor.symbol == kFixed ? padding::exact(factor.size) : axis(factor.symbol));
  return padding::flattened(parts);
}

}  // namespace systole::dynamic
