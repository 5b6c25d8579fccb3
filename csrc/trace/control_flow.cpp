#include "trace/control_flow.h"

#include <algorithm>

#include "hlo/regions.h"
#include "lowering/core/forms.h"
#include "lowering/random/random.h"

namespace systole::trace {
namespace {

using hlo::Value, hlo::Values;

Values joined(std::initializer_list<std::span<const Value>> parts) {
  Values all;
  for (std::span<const Value> part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

// Builds a closure that calls others. It takes over their constants, scalars and checks.
class Composer {
 public:
  // A closure, with the values that stand for its constants and scalars.
  struct Callee {
    const Closure& closure;
    Values constants, scalars;
    size_t first_check;
  };

  explicit Composer(const Types& types) {
    for (int i = 0; i < std::ssize(types); ++i) {
      const bool is_empty = types[i].numel() == 0;
      arguments.push_back(is_empty ? hlo::zeros(types[i].dims, types[i].dtype)
                                   : builder_.array(types[i]));
      if (!is_empty) positions_.push_back(i);
    }
  }

  Callee adopt(const Closure& closure) {
    Callee callee{closure, {}, {}, checks_.size()};
    for (const ArrayPtr& constant : closure.constants)
      callee.constants.push_back(builder_.array(*constants_.emplace_back(constant)->type));
    for (size_t position = 0; const hlo::ScalarSlot& slot : closure.fragment->scalars) {
      callee.scalars.push_back(builder_.scalar(slot.dtype, slot.folding));
      const auto random = std::ranges::find(closure.random_words, position, &RandomWord::position);
      scalars_.push_back({std::span(closure.words).subspan(position, hlo::word_count(slot.dtype)),
                          random == closure.random_words.end() ? nullptr : &*random});
      position += hlo::word_count(slot.dtype);
    }
    checks_.insert(checks_.end(), closure.fragment->checks.begin(), closure.fragment->checks.end());
    return callee;
  }

  // One for each check of the closures that were adopted.
  Values passed() const { return Values(checks_.size(), hlo::scalar(i64, hlo::kPassed)); }

  // Notes the first failure of each check in `statuses`. Each `round` has its own random numbers.
  Values call(const Callee& callee, const Values& given, Values& statuses,
              const Value& round = {}) const {
    Values taken;
    for (int position : callee.closure.arguments) taken.push_back(given.at(position));
    const Values scalars = round.defined() ? with_keys_of_round(callee, round) : callee.scalars;
    const Values returned =
        hlo::inlined(callee.closure.fragment->function, joined({taken, callee.constants, scalars}));
    Values results;
    auto next = returned.begin();
    for (const Type& type : callee.closure.results)
      results.push_back(type.numel() > 0 ? *next++ : hlo::zeros(type.dims, type.dtype));
    for (size_t i = callee.first_check; next != returned.end(); ++i)
      statuses[i] = hlo::select(statuses[i] == hlo::kPassed, *next++, statuses[i]);
    return results;
  }

  // Takes the results, and after them the statuses.
  Closure finish(Values values) {
    const size_t count = values.size() - checks_.size();
    for (size_t i = 0; i < checks_.size(); ++i)
      builder_.check(values[count + i] != hlo::kPassed, values[count + i], checks_[i]);
    values.resize(count);
    Closure closure;
    for (const Value& value : values) closure.results.push_back(value.type());
    std::erase_if(values, [](const Value& value) { return value.numel() == 0; });

    const hlo::FragmentBuilder::Built built = builder_.finish(values);
    closure.fragment = built.fragment;
    for (size_t i : built.arrays) {
      if (i < positions_.size()) {
        closure.arguments.push_back(positions_[i]);
      } else {
        closure.constants.push_back(constants_[i - positions_.size()]);
      }
    }
    for (int i : built.scalars) {
      const auto& [words, random] = scalars_[i];
      if (random != nullptr)
        closure.random_words.push_back({closure.words.size(), random->shift, random->starts_op});
      closure.words.insert(closure.words.end(), words.begin(), words.end());
    }
    return closure;
  }

  Values arguments;

 private:
  struct Scalar {
    std::span<const int32_t> words;
    const RandomWord* random;
  };

  static Values with_keys_of_round(const Callee& callee, const Value& round) {
    Values scalars = callee.scalars;
    const std::vector<RandomWord>& random = callee.closure.random_words;
    for (size_t i = 0, position = 0; i < scalars.size(); ++i) {
      // A key's high word follows its low one.
      const auto word = std::ranges::find(random, position, &RandomWord::position);
      if (word != random.end() && word->shift == 0) {
        const auto key = lowering::RandomKey{scalars[i], scalars.at(i + 1)}.fork(round);
        scalars[i] = key.low;
        scalars[i + 1] = key.high;
      }
      position += hlo::word_count(scalars[i].dtype());
    }
    return scalars;
  }

  hlo::FragmentBuilder builder_;
  // What the builder's arrays and scalars stand for.
  std::vector<int> positions_;
  std::vector<ArrayPtr> constants_;
  std::vector<Scalar> scalars_;
  std::vector<hlo::Check> checks_;
};

Value as_condition(const Value& x) { return hlo::reshape(x, {}).to(pred); }

}  // namespace

Closure closure_of(const Capture& capture, size_t argument_count, std::span<const Slot> slots,
                   Types results) {
  const std::vector<ArrayPtr>& inputs = capture.tape.inputs();
  Closure closure{merge(capture.tape, slots), {}, {}, capture.tape.words(), capture.random_words,
                  std::move(results)};
  for (int i = 0; i < static_cast<int>(argument_count); ++i) closure.arguments.push_back(i);
  closure.constants.assign(inputs.begin() + std::ssize(closure.arguments), inputs.end());
  return closure;
}

Closure cond(const Types& arguments, const Closure& if_true, const Closure& if_false) {
  Composer composer(arguments);
  const Composer::Callee first = composer.adopt(if_true), second = composer.adopt(if_false);
  const auto run = [&](const Composer::Callee& callee) {
    Values statuses = composer.passed();
    const Values results = composer.call(callee, composer.arguments, statuses);
    return joined({results, statuses});
  };
  return composer.finish(hlo::branch(
      as_condition(composer.arguments[0]), [&] { return run(first); },
      [&] { return run(second); }));
}

Closure while_loop(const Types& arguments, const Closure& test, const Closure& body) {
  Composer composer(arguments);
  const Composer::Callee tested = composer.adopt(test), repeated = composer.adopt(body);
  const size_t count = body.results.size();
  const auto others = std::span(composer.arguments).subspan(count);
  // The test's checks have to reach the results, so it is not in the loop's own condition.
  const auto with_verdict = [&](std::span<const Value> state, Values statuses, const Value& round) {
    Value goes_on =
        as_condition(composer.call(tested, joined({state, others}), statuses, round)[0]);
    for (const Value& status : statuses) goes_on = goes_on & (status == hlo::kPassed);
    return joined({state, statuses, Values{round, goes_on}});
  };
  Values last = hlo::while_loop(
      with_verdict(std::span(composer.arguments).first(count), composer.passed(),
                   hlo::scalar(u32, 0)),
      [](const Values& now) { return now.back(); },
      [&](const Values& now) {
        const Value& round = now[now.size() - 2];
        Values statuses(now.begin() + static_cast<ptrdiff_t>(count), now.end() - 2);
        const Values next =
            composer.call(repeated, joined({std::span(now).first(count), others}), statuses, round);
        return with_verdict(next, statuses, round + 1);
      });
  last.resize(last.size() - 2);
  return composer.finish(last);
}

Closure scan(const Types& arguments, size_t carried, size_t sliced, bool reverse,
             const Closure& body, const lowering::Forms& forms) {
  Composer composer(arguments);
  const Composer::Callee repeated = composer.adopt(body);
  const int64_t length = arguments.at(carried).dims.at(0);
  const size_t count = body.results.size();
  Values start(composer.arguments.begin(),
               composer.arguments.begin() + static_cast<ptrdiff_t>(carried));
  for (const Type& type : std::span(body.results).subspan(carried)) {
    start.push_back(hlo::zeros(inserted(type.dims, 0, length),
                               forms.dtype_for_partial_write(type.dtype, INT64_MAX)));
  }

  Values last = hlo::for_loop(
      length, joined({start, composer.passed()}), [&](const Value& round, Values now) {
        const Value index = reverse ? length - round - 1 : round;
        Values given = composer.arguments;
        std::copy_n(now.begin(), carried, given.begin());
        for (Value& x : std::span(given).subspan(carried, sliced))
          x = hlo::squeeze(hlo::dynamic_narrow(x, 0, index, 1), 0);
        Values statuses(now.begin() + static_cast<ptrdiff_t>(count), now.end());
        Values next = composer.call(repeated, given, statuses, round);
        for (size_t i = carried; i < count; ++i) {
          Values starts(now[i].rank(), hlo::scalar(i32, 0));
          starts[0] = index;
          next[i] = hlo::dynamic_update_slice(
              now[i], hlo::unsqueeze(hlo::bitcast(next[i], now[i].dtype()), 0), starts);
        }
        return joined({next, statuses});
      });
  for (size_t i = carried; i < count; ++i) last[i] = hlo::bitcast(last[i], body.results[i].dtype);
  return composer.finish(last);
}

}  // namespace systole::trace
