#include "distributed/collective.h"

#include <optional>

#include "execute/runtime.h"
#include "hlo/attributes.h"
#include "trace/relay.h"

namespace systole::distributed {
namespace {

using hlo::Opcode;
using hlo::Value;
using Kind = Collective::Kind;

Value combine(Reduction reduction, const Value& a, const Value& b) {
  constexpr std::array opcodes{Opcode::add,     Opcode::multiply, Opcode::minimum, Opcode::maximum,
                               Opcode::bit_and, Opcode::bit_or,   Opcode::bit_xor};
  return hlo::binary(opcodes[static_cast<size_t>(reduction)], a, b);
}

// The size of a group, and the number of replicas in all groups.
struct Ranks {
  int64_t count, replicas;
  operator int64_t() const { return count; }
  hlo::ReplicaGroups groups() const { return {replicas / count, count}; }
};

Value among_all(Opcode opcode, const Value& x, const Dims& dims, hlo::Attributes&& attributes,
                std::optional<Reduction> reduction = {}) {
  std::vector<hlo::Block> regions;
  if (reduction) {
    const Type element{x.dtype(), {}};
    regions.push_back(hlo::Builder::current().region({element, element}, [&](const auto& pair) {
      return hlo::Values{combine(*reduction, pair[0], pair[1])};
    }));
  }
  return hlo::emit(opcode, {x}, {x.dtype(), dims}, std::move(attributes), std::move(regions));
}

Value all_gather(const Value& x, Ranks ranks) {
  return among_all(Opcode::all_gather, x, with(x.dims(), 0, x.size(0) * ranks),
                   hlo::attr::AllGather{.dim = 0, .groups = ranks.groups()});
}

Value all_to_all(const Value& x, Ranks ranks) {
  return among_all(Opcode::all_to_all, x, x.dims(),
                   hlo::attr::AllToAll{.split_dim = 0, .concat_dim = 0, .groups = ranks.groups()});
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
  return hlo::reduce(by_rank(joined, ranks), identity, {0},
                     [&](const Value& a, const Value& b) { return combine(reduction, a, b); });
}

// A TPU holds such a number as two halves, which its links can move but not combine.
bool is_wide(const Value& x) { return item_size(x.dtype()) >= 8; }

// Otherwise the parts are moved, and each chip combines them.
bool reduces_natively(Reduction reduction, const Value& x) {
  return !is_wide(x) && reduction < Reduction::bit_and;
}

Value all_reduce(Reduction reduction, const Value& x, Ranks ranks) {
  if (!reduces_natively(reduction, x)) return reduce_parts(reduction, all_gather(x, ranks), ranks);
  return among_all(Opcode::all_reduce, x, x.dims(), hlo::attr::AllReduce{ranks.groups()},
                   reduction);
}

// XLA's own broadcast is in neither plugin. Adding bits keeps every value as it is.
Value broadcast(const Value& x, int root, Ranks ranks) {
  if (is_wide(x)) return hlo::narrow(all_gather(x, ranks), 0, root * x.size(0), x.size(0));
  const bool is_pred = x.dtype() == pred;
  const Value bits = is_pred ? x.to(u8) : hlo::bitcast(x, unsigned_of_size(item_size(x.dtype())));
  const Value is_root = hlo::emit(Opcode::replica_id, {}, {u32, {}}) == root;
  const Value total = all_reduce(Reduction::sum, hlo::select(is_root, bits, 0), ranks);
  return is_pred ? total.to(pred) : hlo::bitcast(total, x.dtype());
}

Value formula(const Collective& collective, const Value& x, Ranks ranks) {
  switch (collective.kind) {
    case Kind::all_reduce:
      return all_reduce(collective.reduction, x, ranks);
    case Kind::all_gather:
      return all_gather(x, ranks);
    case Kind::reduce_scatter:
      if (!reduces_natively(collective.reduction, x))
        return reduce_parts(collective.reduction, all_to_all(x, ranks), ranks);
      return among_all(Opcode::reduce_scatter, x, collective.result_dims(x.dims(), ranks),
                       hlo::attr::ReduceScatter{.dim = 0, .groups = ranks.groups()},
                       collective.reduction);
    case Kind::all_to_all:
      return all_to_all(x, ranks);
    case Kind::broadcast:
      return broadcast(x, collective.root, ranks);
    case Kind::transfer:
      break;
  }
  return hlo::emit(Opcode::collective_permute, {x}, x.type(),
                   hlo::attr::CollectivePermute{.source = 0, .target = 1});
}

Value formula_alone(const Collective& collective, const Value& x, Ranks ranks) {
  const Dims dims = collective.result_dims(x.dims(), ranks);
  if (collective.kind == Kind::all_gather)
    return hlo::reshape(hlo::broadcast_to(x, join({ranks.count}, x.dims())), dims);
  const Value part = hlo::narrow(x, 0, 0, dims[0]);
  return collective.sums() ? part * ranks.count : part;
}

const Memos::Kind<hlo::Fragment> kFragments(48 << 20, [](const hlo::Fragment& fragment) {
  return fragment.host_bytes();
});

hlo::FragmentPtr build(const Collective& collective, const Type& type, Ranks ranks, bool alone) {
  const auto key = CacheKey::of(collective.kind, collective.reduction, collective.root, ranks.count,
                                ranks.replicas, alone, type);
  return execute::Runtime::get().memos().get(kFragments, key, [&] {
    hlo::FragmentBuilder builder;
    const Value x = builder.array(type);
    const auto run = alone ? formula_alone : formula;
    const Value result = run(collective, x, ranks);
    const Collective of_codes = collective.kind == Kind::transfer
                                    ? collective
                                    : Collective{Kind::all_reduce, Reduction::max};
    trace::add_relay(builder, [&](const Value& code) {
      return hlo::reshape(run(of_codes, hlo::reshape(code, {1}), ranks), {});
    });
    return builder.finish({result}).fragment;
  });
}

}  // namespace

Dims Collective::result_dims(Dims dims, int64_t ranks) const {
  if (kind == Kind::all_gather) dims[0] *= ranks;
  if (kind == Kind::reduce_scatter) dims[0] /= ranks;
  return dims;
}

hlo::FragmentPtr lower(const Collective& collective, const Type& type, int64_t ranks,
                       int64_t replicas) {
  return build(collective, type, {ranks, replicas}, false);
}

hlo::FragmentPtr stand_in(const Collective& collective, const Type& type, int64_t ranks) {
  return build(collective, type, {ranks, ranks}, true);
}

}  // namespace systole::distributed
