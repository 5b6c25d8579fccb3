// Padding for the instructions that move elements.
#include <algorithm>

#include "hlo/collectives.h"
#include "padding/rules.h"

namespace systole::padding {
namespace {

using namespace hlo;

// A write for each part is slow to compile if there are many, and a gather is slow to run if the
// result is long.
constexpr size_t kMostPartsWritten = 8;
constexpr int64_t kLongestGathered = 1 << 16;

// The dimensions whose sizes or padding differ.
Dims differing(const Axes& a, const Axes& b) {
  Dims dims = range(std::ssize(a));
  std::erase_if(dims, [&](int64_t dim) { return a[dim] == b[dim]; });
  return dims;
}

// The operands from `first` on, clamped so that the window stays among the elements in use. XLA
// would only keep it inside the padded buffer.
Values starts_of(PaddedOp& op, size_t first, const Axes& window) {
  Values starts(op.operands.begin() + static_cast<ptrdiff_t>(first), op.operands.end());
  for (size_t dim = 0; dim < starts.size(); ++dim) {
    const Number whole = length_of(op.in[0][dim]), part = length_of(window[dim]);
    if (op.in_range[first + dim] || (!whole.varies && !part.varies)) continue;
    starts[dim] =
        clamp(starts[dim], 0, op.sizes.of({whole.value - part.value, true}, starts[dim].dtype()));
  }
  return starts;
}

// Writes the part of `update` that is in use. Both are contiguous along `dims`, and alike
// otherwise.
Value written(Sizes& sizes, const Value& x, Value update, const Axes& axes, const Dims& dims,
              Values starts) {
  std::vector<std::pair<int64_t, Value>> masks;
  for (int64_t dim : dims) {
    if (!varies(axes[dim])) continue;
    // A window that would pass the end starts earlier, and the update lies further along in it.
    const int64_t length = std::min(update.size(dim), x.size(dim));
    const Value corner = minimum(starts[dim], x.size(dim) - length);
    const Value shift = (starts[dim] - corner).to(i32), index = iota({length}, 0) - shift;
    update = padded_slice(update, dim, -shift, length, length, 0);
    masks.emplace_back(dim, (index >= 0) & (index < sizes.of(length_of(axes[dim]))));
    starts[dim] = corner;
  }
  for (const auto& [dim, mask] : masks) {
    update =
        select(along(mask, update.dims(), dim), update, dynamic_slice(x, starts, update.dims()));
  }
  return dynamic_update_slice(x, update, starts);
}

// Joins the operands with their padding, and gathers the elements in use.
Value joined_by_gather(PaddedOp& op, int64_t dim) {
  Values ends, gaps;
  for (int64_t end = 0; const size_t i : range(std::ssize(op.in))) {
    op.make_contiguous(i, {dim});
    const Axis& axis = op.in[i][dim];
    end += size_of(axis);
    if (!varies(axis)) continue;
    ends.push_back(op.sizes.of({end, true}));
    gaps.push_back(op.sizes.of({bound_of(axis) - size_of(axis), true}));
  }
  const int64_t length = bound_of(op.out[0][dim]);
  const Value skipped =
      select(iota({length, std::ssize(ends)}, 0) >= stack(ends, 0), stack(gaps, 0), 0);
  const Value places = unsqueeze(iota({length}, 0) + sum(skipped, {1}), 1);
  return move_dim(gather(concatenate(op.operands, dim), places, {{dim}}), 0, dim);
}

const Addressing& addressing_of(const PaddedOp& op, const Indexing& indexing) {
  require(!varies(op.in[1].back()), "the number of coordinates in an index may not vary");
  return indexing.addressing;
}

Value wide_enough(const Value& indices) {
  return indices.dtype() == i32 ? indices : indices.to(i64);
}

}  // namespace

Values pad_bitcast(PaddedOp& op) {
  const Axes& longer = op.in[0].size() > op.out[0].size() ? op.in[0] : op.out[0];
  require(op.in[0].size() == op.out[0].size() || !varies(longer.back()),
          "the parts of a number may not vary");
  return {};
}

Values pad_broadcast(PaddedOp& op) {
  const Dims& mapping = op.attributes<attr::Broadcast>().mapping;
  Value& x = op.operands[0];
  Axes& axes = op.in[0];
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    const Axis& wanted = op.out[0][mapping[dim]];
    if (axes[dim] == wanted) continue;
    // A dimension that is sometimes broadcast and sometimes not has a bound of its own.
    const Axes before = axes;
    axes[dim] = size_of(axes[dim]) == 1 ? exact(1) : wanted;
    x = op.sizes.converted(x, before, axes);
  }
  return {};
}

Values pad_iota(PaddedOp& op) {
  const int64_t dim = op.attributes<attr::Iota>().dim;
  if (is_contiguous(op.out[0][dim])) return {};
  return {along(op.sizes.index(op.out[0][dim]).to(op.dtype), bounds_of(op.out[0]), dim)};
}

Values pad_reshape(PaddedOp& op) {
  return {op.sizes.rearranged(op.operands[0], op.in[0], op.out[0])};
}

Values pad_slice(PaddedOp& op) {
  const auto& slice = op.attributes<attr::Slice>();
  const std::vector<Number> starts = op.numbers(slice.starts);
  Dims dims = range(op.operands[0].rank());
  std::erase_if(
      dims, [&](int64_t dim) { return op.in[0][dim] == op.out[0][dim] && slice.starts[dim] == 0; });
  op.make_contiguous(0, dims);
  Value x = op.operands[0];
  for (int64_t dim : dims) {
    const Number start = starts[dim];
    const Axis& axis = op.out[0][dim];
    const int64_t step = slice.steps[dim], length = (bound_of(axis) - 1) * step + 1;
    x = start.varies
            ? padded_slice(x, dim, op.sizes.of(start), length, 0, varies(axis) ? length : 0)
            : padded_slice(x, dim, start.value, length);
    x = narrow(x, dim, 0, bound_of(axis), step);
  }
  return {op.finish(x, dims)};
}

Values pad_dynamic_slice(PaddedOp& op) {
  const Values starts = starts_of(op, 1, op.out[0]);
  const Dims dims = differing(op.in[0], op.out[0]), bounds = bounds_of(op.out[0]);
  op.make_contiguous(0, dims);
  Dims room(bounds.size());
  for (int64_t dim : dims) room[dim] = varies(op.out[0][dim]) ? bounds[dim] : 0;
  const Value x = hlo::pad(op.operands[0], 0, Dims(room.size()), room);
  return {op.finish(dynamic_slice(x, starts, bounds), dims)};
}

Values pad_dynamic_update_slice(PaddedOp& op) {
  const Values starts = starts_of(op, 2, op.in[1]);
  const Dims dims = differing(op.in[0], op.in[1]);
  op.make_contiguous(0, dims);
  op.make_contiguous(1, dims);
  return {
      op.finish(written(op.sizes, op.operands[0], op.operands[1], op.in[1], dims, starts), dims)};
}

// All ranks pad alike, so the padding can travel. But each rank's part must have its own.
Values pad_collective(PaddedOp& op) {
  const Opcode opcode = op.instruction.opcode;
  const Axis &in = op.in[0][0], &out = op.out[0][0];
  if (opcode == Opcode::all_reduce || (!varies(in) && !varies(out))) return {};
  const ReplicaGroups& groups = *groups_of(op.instruction);
  const Axis part =
      opcode == Opcode::all_gather ? in
      : opcode == Opcode::reduce_scatter
          ? out
          : Axis{{size_of(in) / groups.size, (bound_of(in) + groups.size - 1) / groups.size, true}};
  Axes by_rank = op.in[0];
  by_rank[0] = flattened({exact(groups.size), part});
  Value& x = op.operands[0];
  if (opcode != Opcode::all_gather) x = op.sizes.converted(x, op.in[0], by_rank);
  if (opcode == Opcode::reduce_scatter) return {};
  return {op.sizes.converted(
      opcode == Opcode::all_gather ? all_gather(x, groups) : all_to_all(x, groups), by_rank,
      op.out[0])};
}

Values pad_concatenate(PaddedOp& op) {
  const int64_t dim = op.attributes<attr::Concatenate>().dim;
  const auto is_padded = [&](const Axes& axes) { return varies(axes[dim]); };
  if (std::ranges::none_of(op.in, is_padded) && !is_padded(op.out[0])) return {};
  if (op.in.size() > kMostPartsWritten && std::ranges::any_of(op.in, is_padded) &&
      bound_of(op.out[0][dim]) <= kLongestGathered)
    return {op.finish(joined_by_gather(op, dim), {dim})};
  Value all;
  Number offset{0};
  for (size_t i = 0; i < op.in.size(); ++i) {
    const Number length = length_of(op.in[i][dim]);
    if (length.value == 0) continue;
    op.make_contiguous(i, {dim});
    if (all.defined()) {
      Values starts(all.rank(), scalar(i32, 0));
      starts[dim] = op.sizes.of(offset);
      all = written(op.sizes, all, op.operands[i], op.in[i], {dim}, starts);
    } else {
      all = padded_slice(op.operands[i], dim, 0, bound_of(op.out[0][dim]));
    }
    offset = {offset.value + length.value, offset.varies || length.varies};
  }
  return {op.finish(all, {dim})};
}

Values pad_pad(PaddedOp& op) {
  const auto& original = op.attributes<attr::Pad>();
  const std::vector<Number> edges = op.numbers(original.low);
  const Dims& gaps = original.interior;
  Dims low = original.low, high = original.high, dims;
  for (int64_t dim = 0; dim < std::ssize(low); ++dim) {
    const Axis &from = op.in[0][dim], &to = op.out[0][dim];
    const bool moves = edges[dim].varies;
    if (!moves && (from == to ? !varies(from) || (low[dim] == 0 && gaps[dim] == 0)
                              : !varies(from) && !varies(to))) {
      continue;
    }
    dims.push_back(dim);
    low[dim] = high[dim] = 0;
  }
  op.make_contiguous(0, dims);
  const Value& fill = op.operands[1];
  if (op.operands[0].numel() == 0) return {full(bounds_of(op.out[0]), op.dtype, fill)};
  Value x = hlo::pad(op.operands[0], fill, low, high, gaps);
  for (int64_t dim : dims) {
    const Number edge = edges[dim], size = length_of(op.in[0][dim]);
    const int64_t length = bound_of(op.out[0][dim]);
    const Value start = op.sizes.of(edge), index = iota({length}, 0) - start;
    x = edge.varies ? padded_slice(x, dim, -start, length, length, length)
                    : padded_slice(x, dim, -edge.value, length);
    const Value end = op.sizes.of({(size.value - 1) * (gaps[dim] + 1) + 1, size.varies});
    x = select(along((index >= 0) & (index < end), x.dims(), dim), x, fill);
  }
  return {op.finish(x, dims)};
}

Values pad_reverse(PaddedOp& op) {
  const Dims& dims = op.attributes<attr::Reverse>().dims;
  op.make_contiguous(0, dims);
  Value x = reverse(op.operands[0], dims);
  for (int64_t dim : dims) {
    const Number size = length_of(op.in[0][dim]);
    const int64_t bound = x.size(dim);
    if (size.varies) x = padded_slice(x, dim, bound - op.sizes.of(size), bound, 0, bound);
  }
  return {op.finish(x, dims)};
}

Values pad_gather(PaddedOp& op) {
  const Addressing& addressing = addressing_of(op, op.attributes<attr::Gather>().indexing);
  op.make_contiguous(0, addressing.indexed);
  Value indices = op.operands[1];
  if (std::ranges::any_of(addressing.indexed, [&](int64_t d) { return varies(op.in[0][d]); })) {
    indices = wide_enough(indices);
    Values last;
    for (int64_t dim : addressing.indexed)
      last.push_back(op.sizes.of(length_of(op.in[0][dim]), indices.dtype()) - 1);
    indices = minimum(indices, stack(last, 0));
  }
  return {gather(op.operands[0], indices, addressing)};
}

Values pad_scatter(PaddedOp& op) {
  const Addressing& addressing = addressing_of(op, op.attributes<attr::Scatter>().indexing);
  op.make_contiguous(0, addressing.indexed);
  // What an index in the padding would update is skipped.
  const Value indices =
      op.sizes.masked(wide_enough(op.operands[1]), op.in[1], range(op.operands[1].rank()), -1);
  const Value x = scatter(op.operands[0], indices, op.operands[2], addressing,
                          [&](const Value& a, const Value& b) { return op.region({a}, {b})[0]; });
  return {op.finish(x, addressing.indexed)};
}

}  // namespace systole::padding
