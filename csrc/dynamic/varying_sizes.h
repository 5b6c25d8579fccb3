#pragma once

#include "dynamic/place.h"
#include "padding/variation.h"

namespace systole::dynamic {

// The sizes that vary on a family's latest tape. Each stands for the dimensions, in whatever nodes,
// that have been equal on all its tapes. So those that have to agree are always one size, and those
// that agree by chance become two as soon as they differ. Their indices are the tape's symbols.
class VaryingSizes {
 public:
  using Symbol = padding::Symbol;

  struct Size {
    int64_t value;
    // Its symbol on the tape before, or kFixed.
    Symbol earlier = padding::kFixed;
    // Equal for sizes that have always changed by the same amounts, like a length and the next.
    uint64_t motion = 0;
    // The highest value so far, and whether it has come back after another, as a limit does.
    int64_t peak = 0;
    bool has_peak_returned = false;
    // Empty unless it is a product.
    padding::Extents factors = {};
  };
  // Nodes that vary alike, as the same op of each layer does.
  struct Kind {
    padding::VariationPtr variation;
    // The tape's symbol for each of the fragment's.
    std::vector<Symbol> symbols;
    int64_t nodes = 0;
  };
  static constexpr int64_t kNoKind = -1;

  VaryingSizes() = default;
  // For the tape that follows `earlier`'s, with its nodes still to be added.
  VaryingSizes(int64_t nodes, int64_t run) : kinds_by_node_(nodes, kNoKind), run_(run) {}

  // Returns the new kind. `first` is the node's skeleton on the family's first tape.
  int64_t add_kind(padding::VariationPtr variation, const hlo::Skeleton& first,
                   const VaryingSizes& earlier, int64_t earlier_kind);
  void set_kind(int64_t node, int64_t kind);
  // Once all nodes have their kinds.
  void finish(const VaryingSizes& earlier);

  const std::vector<Size>& all() const { return sizes_; }
  const std::vector<Kind>& kinds() const { return kinds_; }
  // kNoKind for a node in which nothing changes.
  int64_t kind_of(int64_t node) const {
    return kinds_by_node_.empty() ? kNoKind : kinds_by_node_[node];
  }
  Symbol symbol_at(Place place) const;
  const padding::WorkBySize& work() const { return work_; }

 private:
  void keep_product(Size& size, const VaryingSizes& earlier,
                    const std::vector<Symbol>& heirs) const;

  std::vector<Size> sizes_;
  std::vector<Kind> kinds_;
  Dims kinds_by_node_;
  // By the earlier symbol, the first value and the present one.
  std::map<std::array<int64_t, 3>, Symbol> symbols_;
  padding::WorkBySize work_;
  int64_t run_ = 0;
};

}  // namespace systole::dynamic
