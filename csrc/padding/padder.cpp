#include "padding/padder.h"

#include <algorithm>

#include "base/invariant.h"
#include "padding/rules.h"
#include "padding/variation.h"

namespace systole::padding {
namespace {

using namespace hlo;

using Rule = Values (*)(PaddedOp&);

// Null if the instruction needs no more than the padded types.
Rule rule_for(Opcode opcode) {
  switch (traits(opcode).padding) {
    case PaddingRule::as_data:
      return nullptr;
    case PaddingRule::bitcast:
      return pad_bitcast;
    case PaddingRule::broadcast:
      return pad_broadcast;
    case PaddingRule::collective:
      return pad_collective;
    case PaddingRule::concatenate:
      return pad_concatenate;
    case PaddingRule::convolution:
      return pad_convolution;
    case PaddingRule::dot:
      return pad_dot;
    case PaddingRule::dynamic_slice:
      return pad_dynamic_slice;
    case PaddingRule::dynamic_update:
      return pad_dynamic_update_slice;
    case PaddingRule::fft:
      return pad_fft;
    case PaddingRule::gather:
      return pad_gather;
    case PaddingRule::iota:
      return pad_iota;
    case PaddingRule::pad:
      return pad_pad;
    case PaddingRule::reduce:
      return pad_reduce;
    case PaddingRule::reduce_window:
      return pad_reduce_window;
    case PaddingRule::reshape:
      return pad_reshape;
    case PaddingRule::reverse:
      return pad_reverse;
    case PaddingRule::scatter:
      return pad_scatter;
    case PaddingRule::slice:
      return pad_slice;
    case PaddingRule::sort:
      return pad_sort;
    case PaddingRule::top_k:
      return pad_top_k;
    // The Padder rewrites constants itself, and is given no op that lacks a rule.
    case PaddingRule::constant:
    case PaddingRule::none:
      break;
  }
  broken("no padding rule for ", traits(opcode).spelling);
}

class Padder : public Rebuilder {
 public:
  // With `at_exact_size`, only the parameters and the results are padded.
  Padder(const Fragment& fragment, const Varying& varying, const Axes& axes, bool poison,
         bool at_exact_size)
      : Rebuilder(fragment.function),
        fragment_(fragment),
        varying_(varying),
        axes_(axes),
        poison_(poison),
        at_exact_size_(at_exact_size),
        in_range_(original_.types.size()) {
    // The host's scalars are offsets only in views, which PyTorch has checked.
    for (Id id : std::span(original_.body.parameters).subspan(fragment.array_count))
      in_range_[id] = true;
  }

  Axes axes_of(Id id) const {
    Axes axes;
    for (size_t offset = fragment_.skeleton->offsets[id]; int64_t size : original_.types[id].dims) {
      const Symbol symbol = varying_.symbols[offset++];
      axes.push_back(symbol == kFixed ? exact(size) : axes_[symbol]);
    }
    return axes;
  }

  Sizes sizes;
  double bytes = 0, largest_bytes = 0;

 protected:
  Type type_of(Id id) const override {
    const Type& type = original_.types[id];
    if (inside_exact_ || !is_padded(id)) return type;
    return {type.dtype, bounds_of(axes_of(id))};
  }

  Values rewrite_body(const Values& parameters) override {
    const Block& body = original_.body;
    if (!at_exact_size_) return poisoned(run(body, parameters), body.results);
    Values values = parameters;
    for (size_t i = 0; i < values.size(); ++i)
      values[i] =
          sizes.converted(values[i], axes_of(body.parameters[i]), exact_axes(body.parameters[i]));
    inside_exact_ = true;
    values = run(body, values);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = sizes.converted(values[i], exact_axes(body.results[i]), axes_of(body.results[i]));
    return values;
  }

  Values rewrite(const Instruction& instruction, const Values& operands) override {
    if (inside_exact_) return copy(instruction, operands);
    const OpTraits& row = traits(instruction.opcode);
    if (row.padding == PaddingRule::constant) return constant(instruction);
    if (const Id id = instruction.results[0]; is_padded(id) && row.takes_work()) {
      const auto size = static_cast<double>(type_of(id).bytes());
      bytes += size;
      largest_bytes = std::max(largest_bytes, size);
    }
    const Rule rule = rule_for(instruction.opcode);
    if (rule == nullptr) return copy(instruction, operands);

    PaddedOp op = padded_op(instruction, poisoned(operands, instruction.operands));
    const auto padded = [&](Id id) { return is_padded(id); };
    const bool changes = std::ranges::any_of(instruction.operands, padded) ||
                         std::ranges::any_of(instruction.results, padded) ||
                         std::ranges::any_of(op.varying, std::identity());
    ++closed_regions_;
    Values results = changes ? rule(op) : Values{};
    if (results.empty()) results = copy(instruction, op.operands);
    --closed_regions_;
    for (size_t i = 0; i < results.size(); ++i)
      require(results[i].dims() == bounds_of(op.out[i]), "a result is padded in two ways");
    return results;
  }

 private:
  bool is_padded(Id id) const {
    const auto first = varying_.numbers.begin() + fragment_.skeleton->offsets[id];
    const auto last = first + std::ssize(original_.types[id].dims);
    return std::find(first, last, true) != last;
  }

  Axes exact_axes(Id id) const {
    Axes axes;
    for (int64_t size : original_.types[id].dims) axes.push_back(exact(size));
    return axes;
  }

  PaddedOp padded_op(const Instruction& instruction, const Values& operands) {
    const Id last = instruction.results.back();
    PaddedOp op{sizes, instruction, operands,
                {},    {},          original_.types[instruction.results[0]].dtype};
    for (Id id : instruction.operands) {
      op.in.push_back(axes_of(id));
      op.in_range.push_back(in_range_[id]);
    }
    for (Id id : instruction.results) op.out.push_back(axes_of(id));
    size_t offset = fragment_.skeleton->offsets[last] + original_.types[last].dims.size();
    for (std::span<const int64_t> field : size_fields(instruction)) {
      for (size_t i = 0; i < field.size(); ++i) op.varying.push_back(varying_.numbers[offset++]);
    }
    if (!instruction.regions.empty()) op.region = reducer_of(instruction);
    return op;
  }

  Values constant(const Instruction& instruction) {
    const Id id = instruction.results[0];
    const auto& [dtype, bits] = attributes_of<attr::Constant>(instruction);
    if (!size_fields(instruction).empty() && varying_.numbers[fragment_.skeleton->offsets[id]]) {
      // XLA lets no reducer or comparison use a value from outside.
      require(closed_regions_ == 0, "a reducer's constant varies");
      return {sizes.operand(bits, dtype)};
    }
    in_range_[id] = bits == 0;
    return copy(instruction, {});
  }

  Values poisoned(Values values, const Ids& ids) {
    for (size_t i = 0; poison_ && i < values.size(); ++i) {
      if (!is_padded(ids[i])) continue;
      const DType dtype = values[i].dtype();
      const Value bad = is_inexact(dtype) ? scalar(dtype, kNaN)
                        : ids[i] % 2 == 0 ? highest(dtype)
                                          : lowest(dtype);
      values[i] = sizes.masked(values[i], axes_of(ids[i]), range(values[i].rank()), bad);
    }
    return values;
  }

  const Fragment& fragment_;
  const Varying& varying_;
  const Axes& axes_;
  const bool poison_, at_exact_size_;
  bool inside_exact_ = false;
  // How many reducers or comparisons enclose the instruction that is being rewritten.
  int closed_regions_ = 0;
  // By Id: whether it is an offset that needs no clamping.
  std::vector<bool> in_range_;
};

const Memos::Kind<Fragment> kFragments(128 << 20, [](const Fragment& fragment) {
  return fragment.host_bytes();
});
// Their fragments are counted above.
const Memos::Kind<Padded> kPadded(96 << 20, [](const Padded& padded) {
  constexpr size_t kBytesPerLayout = 400;
  return static_cast<int64_t>(padded.words.size() * sizeof(int32_t) +
                              (padded.arrays.size() + padded.results.size()) * kBytesPerLayout);
});

// All the sizes under the same bounds give equal fragments, which may be long. This keeps only one.
FragmentPtr shared(const FragmentPtr& fragment, Memos& memos) {
  return memos.get(kFragments, CacheKey::of(fragment->digest, fragment->checks_hash()),
                   [&] { return fragment; });
}

Padded make(const Fragment& fragment, const Varying& varying, const Axes& axes, bool poison,
            bool at_exact_size, Memos& memos) {
  Padder padder(fragment, varying, axes, poison, at_exact_size);
  auto made = std::make_shared<Fragment>();
  made->function = padder.rebuild();
  prune(made->function);
  made->array_count = fragment.array_count;
  made->scalars = fragment.scalars;
  for (size_t i = 0; i < varying.scalars.size(); ++i) {
    if (varying.scalars[i]) made->scalars[i].folding = Folding::never;
  }
  made->scalars.insert(made->scalars.end(), padder.sizes.slots.begin(), padder.sizes.slots.end());
  made->word_count = fragment.word_count + padder.sizes.words.size();
  made->checks = fragment.checks;
  made->sizing = std::ranges::none_of(axes, varies) ? Sizing::exact
                 : at_exact_size                    ? Sizing::refused
                                                    : Sizing::bounded;

  Padded padded{nullptr, padder.sizes.words, {}, {}, padder.bytes, padder.largest_bytes};
  const auto layout_of = [&](Id id) -> LayoutPtr {
    Axes all = padder.axes_of(id);
    if (std::ranges::none_of(all, varies)) return nullptr;
    return std::make_shared<Layout>(fragment.function.types[id].dtype, std::move(all));
  };
  const Block& body = fragment.function.body;
  for (size_t i = 0; i < fragment.array_count; ++i)
    padded.arrays.push_back(layout_of(body.parameters[i]));
  for (size_t i = 0; i < fragment.results.size(); ++i) {
    const LayoutPtr& layout = padded.results.emplace_back(layout_of(body.results[i]));
    made->results.push_back(layout ? std::make_shared<Type>(layout->stored) : fragment.results[i]);
  }
  summarize(*made);
  padded.fragment = shared(made, memos);
  return padded;
}

}  // namespace

std::vector<Number> PaddedOp::numbers(const Dims& field) const {
  size_t offset = 0;
  for (std::span<const int64_t> candidate : size_fields(instruction)) {
    if (candidate.data() == field.data()) {
      std::vector<Number> entries;
      for (int64_t value : field) entries.push_back({value, varying[offset++]});
      return entries;
    }
    offset += candidate.size();
  }
  broken("no such size field in ", traits(instruction.opcode).spelling);
}

void PaddedOp::make_contiguous(size_t operand, const Dims& dims) {
  const Axes to = contiguous(in[operand], dims);
  operands[operand] = sizes.converted(operands[operand], in[operand], to);
  in[operand] = to;
}

Value PaddedOp::finish(const Value& x, const Dims& dims, size_t result) const {
  return sizes.converted(x, contiguous(out[result], dims), out[result]);
}

std::shared_ptr<const Padded> padded(const Fragment& fragment, const Variation& variation,
                                     const Axes& axes, bool poison, Memos& memos) {
  auto key = CacheKey::of(fragment.digest, fragment.checks_hash(), variation.varying->hash, poison);
  for (const Axis& axis : axes) {
    key.add(axis.size());
    for (const Factor& factor : axis)
      key.add(factor.size, factor.bound, factor.varies ? 1 + int{factor.given} : 0);
  }
  return memos.get(kPadded, key, [&] {
    try {
      if (fragment.skeleton->can_pad && !contains(variation.sizes, 0))
        return std::make_shared<Padded>(
            make(fragment, *variation.varying, axes, poison, false, memos));
    } catch (const BrokenInvariant&) {
      throw;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a rule refused, so it runs exact.
    }
    return std::make_shared<Padded>(make(fragment, *variation.varying, axes, poison, true, memos));
  });
}

}  // namespace systole::padding
