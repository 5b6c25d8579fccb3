#include "padding/padder.h"

#include <algorithm>

#include "base/invariant.h"
#include "base/memo.h"
#include "hlo/cpu_forms.h"
#include "padding/rules.h"

namespace systole::padding {
namespace {

using namespace hlo;

// An instruction with no rule treats the padding like any other elements.
Rule rule_for(std::string_view name) {
  static const auto& rules = *new std::unordered_map<std::string_view, Rule>{
      {"bitcast_convert", pad_bitcast},
      {"broadcast_in_dim", pad_broadcast},
      {"chlo.top_k", pad_top_k},
      {"concatenate", pad_concatenate},
      {"convolution", pad_convolution},
      {"dot_general", pad_dot},
      {kDotOfTransposed, pad_dot},
      {"dynamic_slice", pad_dynamic_slice},
      {"dynamic_update_slice", pad_dynamic_update_slice},
      {"gather", pad_gather},
      {"iota", pad_iota},
      {"pad", pad_pad},
      {"reduce", pad_reduce},
      {kStagedReduce, pad_reduce},
      {"reduce_window", pad_reduce_window},
      {"reshape", pad_reshape},
      {"reverse", pad_reverse},
      {"scatter", pad_scatter},
      {"slice", pad_slice},
      {"sort", pad_sort}};
  const auto found = rules.find(name);
  return found != rules.end() ? found->second : nullptr;
}

class Padder : public Rebuilder {
 public:
  // With `at_exact_size`, only the parameters and the results are padded.
  Padder(const Fragment& fragment, const Marks& marks, const std::map<int64_t, Axis>& axes,
         bool poison, bool at_exact_size)
      : Rebuilder(fragment.function),
        fragment_(fragment),
        marks_(marks),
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
    for (size_t place = fragment_.outline->places[id]; int64_t size : original_.types[id].dims)
      axes.push_back(marks_.numbers[place++] && size > 0 ? axes_.at(size) : exact(size));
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
    if (instruction.name == "constant") return constant(instruction);
    if (const Id id = instruction.results[0]; is_padded(id) && !takes_no_work(instruction)) {
      const auto size = static_cast<double>(type_of(id).bytes());
      bytes += size;
      largest_bytes = std::max(largest_bytes, size);
    }
    const Rule rule = rule_for(instruction.name);
    if (rule == nullptr) return copy(instruction, operands);

    Site site = site_of(instruction, poisoned(operands, instruction.operands));
    const auto has_change = [](const std::vector<Number>& list) {
      return std::ranges::any_of(list, &Number::varies);
    };
    const auto padded = [&](Id id) { return is_padded(id); };
    const bool changes = std::ranges::any_of(instruction.operands, padded) ||
                         std::ranges::any_of(instruction.results, padded) ||
                         std::ranges::any_of(site.numbers, has_change);
    ++closed_regions_;
    Values results = changes ? rule(site) : Values{};
    if (results.empty()) results = copy(instruction, site.operands);
    --closed_regions_;
    for (size_t i = 0; i < results.size(); ++i)
      require(results[i].dims() == bounds_of(site.out[i]), "a result is padded in two ways");
    return results;
  }

 private:
  bool is_padded(Id id) const {
    const auto first = marks_.numbers.begin() + fragment_.outline->places[id];
    const auto last = first + std::ssize(original_.types[id].dims);
    return std::find(first, last, true) != last;
  }

  Axes exact_axes(Id id) const {
    Axes axes;
    for (int64_t size : original_.types[id].dims) axes.push_back(exact(size));
    return axes;
  }

  Site site_of(const Instruction& instruction, const Values& operands) {
    const Id last = instruction.results.back();
    Site site{sizes, instruction, operands, {}, {}, original_.types[instruction.results[0]].dtype};
    for (Id id : instruction.operands) {
      site.in.push_back(axes_of(id));
      site.in_range.push_back(in_range_[id]);
    }
    for (Id id : instruction.results) site.out.push_back(axes_of(id));
    site.numbers.resize(instruction.attributes.lists.size());
    size_t place = fragment_.outline->places[last] + original_.types[last].dims.size();
    for (int64_t list : size_lists(instruction.name)) {
      for (int64_t value : site.list(list))
        site.numbers[list].push_back({value, marks_.numbers[place++]});
    }
    if (!instruction.regions.empty()) site.region = reducer_of(instruction);
    return site;
  }

  Values constant(const Instruction& instruction) {
    const Id id = instruction.results[0];
    const std::vector<Dims>& bits = instruction.attributes.lists;
    if (!bits.empty() && marks_.numbers[fragment_.outline->places[id]]) {
      // XLA lets no reducer or comparison use a value from outside.
      require(closed_regions_ == 0, "a reducer's constant varies");
      return {sizes.operand(bits[0][0], original_.types[id].dtype)};
    }
    in_range_[id] = bits == std::vector<Dims>{{0}};
    return copy(instruction, {});
  }

  Values poisoned(Values values, const std::vector<Id>& ids) {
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
  const Marks& marks_;
  const std::map<int64_t, Axis>& axes_;
  const bool poison_, at_exact_size_;
  bool inside_exact_ = false;
  int closed_regions_ = 0;
  // By Id.
  std::vector<bool> in_range_;
};

// A long fragment is the same for all the sizes under its bounds, and is kept once.
FragmentPtr shared(std::shared_ptr<Fragment> fragment) {
  static auto& known = *new Memo<std::weak_ptr<const Fragment>>(4096);
  const Dims key{fragment->digest[0], fragment->digest[1], fragment->checks_hash()};
  const FragmentPtr earlier =
      known.get(key, [&] { return std::make_shared<std::weak_ptr<const Fragment>>(fragment); })
          ->lock();
  return earlier ? earlier : std::move(fragment);
}

Padded make(const Fragment& fragment, const Marks& marks, const std::map<int64_t, Axis>& axes,
            bool poison, bool at_exact_size) {
  Padder padder(fragment, marks, axes, poison, at_exact_size);
  auto made = std::make_shared<Fragment>();
  made->function = padder.rebuild();
  prune(made->function);
  made->array_count = fragment.array_count;
  made->scalars = fragment.scalars;
  for (size_t i = 0; i < marks.scalars.size(); ++i) {
    if (marks.scalars[i]) made->scalars[i].baking = Baking::never;
  }
  made->scalars.insert(made->scalars.end(), padder.sizes.slots.begin(), padder.sizes.slots.end());
  made->word_count = fragment.word_count + padder.sizes.words.size();
  made->checks = fragment.checks;
  made->sizing = axes.empty() ? Sizing::exact : at_exact_size ? Sizing::refused : Sizing::bounded;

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
  set_digest(*made);
  padded.fragment = shared(std::move(made));
  return padded;
}

}  // namespace

void Site::straighten(size_t operand, const Dims& dims) {
  const Axes to = plain(in[operand], dims);
  operands[operand] = sizes.converted(operands[operand], in[operand], to);
  in[operand] = to;
}

Value Site::finish(const Value& x, const Dims& dims, size_t result) const {
  return sizes.converted(x, plain(out[result], dims), out[result]);
}

std::shared_ptr<const Padded> padded(const Fragment& fragment, const Variation& variation,
                                     const Bounds& bounds, bool poison) {
  static auto& memo = *new Memo<Padded>(8192);
  Dims key{fragment.digest[0], fragment.digest[1], fragment.checks_hash(), variation.marks->hash,
           poison ? 1 : 0};
  std::map<int64_t, Axis> axes;
  for (int64_t size : variation.sizes) {
    if (size == 0) continue;
    for (const Factor& factor : axes[size] = bounds.axis(size))
      key.insert(key.end(), {factor.size, factor.bound, factor.varies ? 1 + int{factor.given} : 0});
  }
  return memo.get(key, [&] {
    try {
      if (fragment.outline->can_pad && !variation.sizes.contains(0))
        return std::make_shared<Padded>(make(fragment, *variation.marks, axes, poison, false));
    } catch (const BrokenInvariant&) {
      throw;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a rule refused, so it runs exact.
    }
    return std::make_shared<Padded>(make(fragment, *variation.marks, axes, poison, true));
  });
}

}  // namespace systole::padding
