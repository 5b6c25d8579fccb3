#include "hlo/fragment.h"

#include <cstring>

#include "hlo/attributes.h"
#include "hlo/printer.h"
#include "hlo/reduction.h"

namespace systole::hlo {
namespace {

// Scalars narrower than a word travel widened.
DType wire_type(DType dtype) { return item_size(dtype) >= 4 ? dtype : is_float(dtype) ? f32 : i32; }

template <class T>
T load(std::span<const int32_t> words) {
  T value{};
  std::memcpy(&value, words.data(), sizeof value);
  return value;
}

Operand literal(std::span<const int32_t> words, DType dtype) {
  if (is_float(dtype)) return dtype == f64 ? load<double>(words) : load<float>(words);
  return item_size(dtype) == 8 ? load<int64_t>(words) : words[0];
}

}  // namespace

int64_t Fragment::checks_hash() const {
  size_t hash = 0;
  for (const Check& check : checks)
    hash = hash * 31 + std::hash<std::string>()(check.message) + static_cast<size_t>(check.kind);
  return static_cast<int64_t>(hash);
}

int64_t Fragment::host_bytes() const {
  // A value's type, its instruction with the lists and attributes, and its share of the skeleton.
  constexpr int64_t kBytesPerValue = 400;
  return static_cast<int64_t>(sizeof(Fragment)) + kBytesPerValue * std::ssize(function.types);
}

void summarize(Fragment& fragment) {
  const Function& function = fragment.function;
  std::string text;
  std::vector<std::string> names;
  for (Id id : function.body.parameters) {
    names.push_back(std::to_string(names.size()));
    text += type_text(function.types[id]);
  }
  for (ScalarSlot slot : fragment.scalars) text += static_cast<char>(slot.folding);
  Printer printer;
  for (const std::string& result : printer.inline_call(function, names))
    text.append(result).append(",");
  text.append(std::to_string(fragment.checks.size())).append(printer.text());
  for_each_instruction(function.body, [&](const Instruction& instruction) {
    const PrecisionConfig* precision = precision_of(instruction);
    if (precision != nullptr && precision->matters) fragment.has_matmul = true;
  });
  uint64_t fnv = 0xcbf29ce484222325;
  for (char c : text) fnv = (fnv ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  fragment.digest = {static_cast<int64_t>(fnv),
                     static_cast<int64_t>(std::hash<std::string>()(text))};
}

Value decode_scalar(const Value& words, int64_t position, DType dtype) {
  if (is_complex(dtype)) {
    const DType part = real_type(dtype);
    return complex(decode_scalar(words, position, part),
                   decode_scalar(words, position + word_count(part), part));
  }
  const auto word = [&](int64_t i) { return reshape(narrow(words, 0, position + i, 1), {}); };
  if (word_count(dtype) == 1) return bitcast(word(0), wire_type(dtype)).to(dtype);
  return bitcast(word(1).to(i64) << 32 | bitcast(word(0), u32).to(i64), dtype);
}

Value constant_scalar(std::span<const int32_t> words, DType dtype) {
  if (!is_complex(dtype)) return scalar(dtype, literal(words, dtype));
  const DType part = real_type(dtype);
  return complex(constant_scalar(words, part),
                 constant_scalar(words.subspan(word_count(part)), part));
}

bool is_round(std::span<const int32_t> words, DType dtype) {
  const DType part = real_type(dtype);
  if (is_complex(dtype) && literal(words.subspan(word_count(part)), part).real != 0) return false;
  const double size = std::abs(literal(words, part).real);
  return size == 0 || size == 0.5 || size == 1 || size == 2 || size == 3;
}

Value FragmentBuilder::array(Type type) {
  return arrays_.emplace_back(builder_.parameter(std::move(type)));
}

Value FragmentBuilder::scalar(DType dtype, Folding folding) {
  foldings_.push_back(folding);
  return scalars_.emplace_back(builder_.parameter({dtype, {}}));
}

void FragmentBuilder::check(const Value& failed, const Value& detail, Check check) {
  if (failed.numel() == 0) return;
  if (detail.defined()) {
    const Value number = detail.dtype() == i64 ? detail : detail.to(i32);
    const Value none = lowest(number.dtype());
    const Value worst = amax(flatten(select(failed, maximum(number, none + 1), none)), {0});
    statuses_.push_back(number.dtype() == i64 ? worst
                                              : select(worst == none, kPassed, worst.to(i64)));
  } else {
    statuses_.push_back(select(any(failed), hlo::scalar(i64, 0), kPassed));
  }
  checks_.push_back(std::move(check));
}

FragmentBuilder::Built FragmentBuilder::finish(Values results) {
  auto fragment = std::make_shared<Fragment>();
  for (const Value& result : results)
    fragment->results.push_back(std::make_shared<Type>(result.type()));
  results.insert(results.end(), statuses_.begin(), statuses_.end());
  fragment->checks = std::move(checks_);
  fragment->function = builder_.finish(results);

  const std::vector<bool> used = prune(fragment->function);
  Ids& parameters = fragment->function.body.parameters;
  parameters.clear();
  const auto keep_used = [&](const Values& candidates) {
    std::vector<int> kept;
    for (int i = 0; i < std::ssize(candidates); ++i) {
      if (!used[candidates[i].id()]) continue;
      parameters.push_back(candidates[i].id());
      kept.push_back(i);
    }
    return kept;
  };
  Built built{fragment, keep_used(arrays_), keep_used(scalars_)};
  fragment->array_count = built.arrays.size();
  for (int i : built.scalars) {
    fragment->scalars.push_back({scalars_[i].dtype(), foldings_[i]});
    fragment->word_count += word_count(scalars_[i].dtype());
  }
  summarize(*fragment);
  fragment->skeleton = std::make_shared<Skeleton>(fragment->function);
  return built;
}

}  // namespace systole::hlo
