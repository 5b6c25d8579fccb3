#pragma once

#include "trace/tape.h"

namespace systole::distributed {

enum class Reduction : uint8_t { sum, product, min, max, bit_and, bit_or, bit_xor };

// What a transport can do, with one array in and one out. All of c10d is made of these. Parts are
// joined and divided along the first dimension.
struct Collective {
  enum class Kind : uint8_t {
    all_reduce,
    all_gather,
    reduce_scatter,
    all_to_all,
    broadcast,
    // From the first of two ranks to the second, always through the host.
    transfer
  };

  Kind kind;
  Reduction reduction = Reduction::sum;
  int root = 0;

  bool sums() const {
    return (kind == Kind::all_reduce || kind == Kind::reduce_scatter) &&
           reduction == Reduction::sum;
  }
  // Whether the input of the rank at this position goes into any result.
  bool needs_input_of(int64_t position) const {
    return position == root || (kind != Kind::broadcast && kind != Kind::transfer);
  }
  Dims result_dims(Dims dims, int64_t ranks) const;
};

// Among the `ranks` members of the program's process group in that slot. Its scalars are a
// trace::Role.
hlo::FragmentPtr lower(const Collective& collective, const Type& type, int64_t slot, int64_t ranks);
// For a compiled graph, which relays its failures once. Its scalar, if it has one, is the role's
// `gives`.
hlo::FragmentPtr lower_without_relay(const Collective& collective, const Type& type, int64_t slot,
                                     int64_t ranks);
const trace::Op& op_of(const Collective& collective);

}  // namespace systole::distributed
