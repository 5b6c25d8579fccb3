#include "dynamic/varying_sizes.h"

#include <algorithm>

namespace systole::dynamic {

using padding::kFixed;

int64_t VaryingSizes::add_kind(padding::VariationPtr variation, const hlo::Skeleton& first,
                               const VaryingSizes& earlier, int64_t earlier_kind) {
  std::vector<Symbol> symbols;
  for (size_t i = 0; i < variation->sizes.size(); ++i) {
    const int64_t offset = variation->offsets[i], value = variation->sizes[i];
    Symbol old = kFixed;
    bool was_guess = false;
    if (earlier_kind != kNoKind) {
      const Kind& kind = earlier.kinds_[earlier_kind];
      const padding::Varying& varying = *kind.variation->varying;
      if (varying.symbols[offset] != kFixed) old = kind.symbols[varying.symbols[offset]];
      was_guess = varying.guessed[offset];
    }
    const int64_t first_value = first.numbers[offset];
    const auto [entry, is_new] =
        symbols_.try_emplace({was_guess ? kFixed : old, first_value, value}, sizes_.size());
    symbols.push_back(entry->second);
    if (!is_new) continue;
    Size size =
        old != kFixed ? earlier.sizes_[old] : Size{.value = first_value, .peak = first_value};
    if (value != size.value) {
      size.motion = KeyHash()(CacheKey::of(size.motion, run_, value - size.value).view());
      if (value >= size.peak) size.has_peak_returned = value == size.peak;
    }
    sizes_.push_back({value, old, size.motion, std::max(size.peak, value), size.has_peak_returned});
  }
  for (auto [symbol, factors] : variation->products) {
    for (padding::Extent& factor : factors) {
      if (factor.symbol != kFixed) factor.symbol = symbols[factor.symbol];
    }
    if (Size& size = sizes_[symbols[symbol]]; size.factors.empty()) size.factors = factors;
  }
  kinds_.push_back({std::move(variation), std::move(symbols)});
  return std::ssize(kinds_) - 1;
}

void VaryingSizes::set_kind(int64_t node, int64_t kind) {
  kinds_by_node_[node] = kind;
  ++kinds_[kind].nodes;
}

void VaryingSizes::finish(const VaryingSizes& earlier) {
  // By earlier symbol, the first that it has become.
  std::vector<Symbol> heirs(earlier.sizes_.size(), kFixed);
  for (auto symbol = static_cast<Symbol>(sizes_.size()); symbol-- > 0;) {
    if (sizes_[symbol].earlier != kFixed) heirs[sizes_[symbol].earlier] = symbol;
  }
  for (Size& size : sizes_) keep_product(size, earlier, heirs);

  std::vector<Symbol> term;
  for (const Kind& kind : kinds_) {
    for (const auto& [symbols, each] : kind.variation->work) {
      term.clear();
      for (Symbol symbol : symbols) term.push_back(kind.symbols[symbol]);
      std::ranges::sort(term);
      padding::Work& total = work_[term];
      total.bytes += each.bytes * static_cast<double>(kind.nodes);
      total.flops += each.flops * static_cast<double>(kind.nodes);
    }
  }
}

// A reshape shows no factor that is 1 just now. A size stays the product that it was, so that this
// takes no other program.
void VaryingSizes::keep_product(Size& size, const VaryingSizes& earlier,
                                const std::vector<Symbol>& heirs) const {
  if (size.earlier == kFixed || !size.factors.empty()) return;
  padding::Extents factors = earlier.sizes_[size.earlier].factors;
  int64_t total = 1;
  for (padding::Extent& factor : factors) {
    if (factor.symbol != kFixed) {
      const Symbol heir = heirs[factor.symbol];
      if (heir == kFixed || &sizes_[heir] == &size) return;
      factor = {sizes_[heir].value, heir};
    }
    total *= factor.size;
  }
  if (total == size.value && total > 0) size.factors = std::move(factors);
}

VaryingSizes::Symbol VaryingSizes::symbol_at(Place place) const {
  if (kind_of(place.node) == kNoKind) return kFixed;
  const Kind& kind = kinds_[kind_of(place.node)];
  const Symbol symbol = kind.variation->varying->symbols[place.offset];
  return symbol == kFixed ? kFixed : kind.symbols[symbol];
}

}  // namespace systole::dynamic
