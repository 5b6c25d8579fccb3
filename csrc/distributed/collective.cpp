#include "distributed/collective.h"

#include "base/invariant.h"
#include "execute/runtime.h"
#include "hlo/collectives.h"
#include "trace/relay.h"

namespace systole::distributed {
namespace {

using hlo::Opcode;
using hlo::Value;
using Kind = Collective::Kind;

using Groups = hlo::ReplicaGroups;

hlo::Combiner combiner_of(Reduction reduction) {
  constexpr std::array opcodes{Opcode::add,     Opcode::multiply, Opcode::minimum, Opcode::maximum,
                               Opcode::bit_and, Opcode::bit_or,   Opcode::bit_xor};
  return [opcode = opcodes[static_cast<size_t>(reduction)]](const Value& a, const Value& b) {
    return hlo::binary(opcode, a, b);
  };
}

Value by_rank(const Value& joined, int64_t ranks) {
  return hlo::reshape(joined, join({ranks}, with(joined.dims(), 0, joined.size(0) / ranks)));
}

Value reduce_parts(Reduction reduction, const Value& joined, int64_t ranks) {
  const DType dtype = joined.dtype();
  const Value identity = reduction == Reduction::min       ? hlo::highest(dtype)
                         : reduction == Reduction::max     ? hlo::lowest(dtype)
                         : reduction == Reduction::product ? hlo::scalar(dtype, 1)
                         : reduction == Reduction::bit_and ? ~hlo::scalar(dtype, 0)
                                                           : hlo::scalar(dtype, 0);
  return hlo::reduce(by_rank(joined, ranks), identity, {0}, combiner_of(reduction));
}

// A TPU holds such a number as two halves, which its links can move but not combine.
bool is_wide(const Value& x) { return item_size(x.dtype()) >= 8; }

// Otherwise the parts are moved, and each chip combines them.
bool reduces_natively(Reduction reduction, const Value& x) {
  return !is_wide(x) && reduction < Reduction::bit_and;
}

Value all_reduce(Reduction reduction, const Value& x, const Groups& groups) {
  return reduces_natively(reduction, x)
             ? hlo::all_reduce(x, groups, combiner_of(reduction))
             : reduce_parts(reduction, hlo::all_gather(x, groups), groups.size);
}

// XLA's own broadcast is in neither plugin. The largest of some bits and zeros is those bits.
Value broadcast(const Value& x, int root, const Value& is_root, const Groups& groups) {
  if (is_wide(x)) return hlo::narrow(hlo::all_gather(x, groups), 0, root * x.size(0), x.size(0));
  const bool is_pred = x.dtype() == pred;
  const Value bits = is_pred ? x.to(u8) : hlo::bitcast(x, unsigned_of_size(item_size(x.dtype())));
  const Value sent = all_reduce(Reduction::max, hlo::select(is_root, bits, 0), groups);
  return is_pred ? sent.to(pred) : hlo::bitcast(sent, x.dtype());
}

Value formula(const Collective& collective, const Value& x, const Value& gives,
              const Groups& groups) {
  const Reduction reduction = collective.reduction;
  switch (collective.kind) {
    case Kind::all_reduce:
      return all_reduce(reduction, x, groups);
    case Kind::all_gather:
      return hlo::all_gather(x, groups);
    case Kind::reduce_scatter:
      return reduces_natively(reduction, x)
                 ? hlo::reduce_scatter(x, groups, combiner_of(reduction))
                 : reduce_parts(reduction, hlo::all_to_all(x, groups), groups.size);
    case Kind::all_to_all:
      return hlo::all_to_all(x, groups);
    case Kind::broadcast:
      return broadcast(x, collective.root, gives != 0, groups);
    case Kind::transfer:
      break;
  }
  broken("a send is no program");
}

const Memos::Kind<hlo::Fragment> kFragments(48 << 20, [](const hlo::Fragment& fragment) {
  return fragment.host_bytes();
});

hlo::FragmentPtr build(const Collective& collective, const Type& type, const Groups& groups,
                       bool relays) {
  const auto key = CacheKey::of(collective.kind, collective.reduction, collective.root, groups.slot,
                                groups.size, relays, type);
  return execute::Runtime::get().memos().get(kFragments, key, [&] {
    hlo::FragmentBuilder builder;
    const Value x = builder.array(type);
    const Value gives = relays ? trace::add_relay(builder, groups) : builder.scalar(i32);
    return builder.finish({formula(collective, x, gives, groups)}).fragment;
  });
}

}  // namespace

Dims Collective::result_dims(Dims dims, int64_t ranks) const {
  if (kind == Kind::all_gather) dims[0] *= ranks;
  if (kind == Kind::reduce_scatter) dims[0] /= ranks;
  return dims;
}

hlo::FragmentPtr lower(const Collective& collective, const Type& type, int64_t slot,
                       int64_t ranks) {
  return build(collective, type, {slot, ranks}, /*relays=*/true);
}

hlo::FragmentPtr lower_without_relay(const Collective& collective, const Type& type, int64_t slot,
                                     int64_t ranks) {
  return build(collective, type, {slot, ranks}, /*relays=*/false);
}

const trace::Op& op_of(const Collective& collective) {
  static const auto& ops =
      *new std::array{trace::Op("c10d::all_reduce"), trace::Op("c10d::all_gather"),
                      trace::Op("c10d::reduce_scatter"), trace::Op("c10d::all_to_all"),
                      trace::Op("c10d::broadcast")};
  return ops.at(static_cast<size_t>(collective.kind));
}

}  // namespace systole::distributed
