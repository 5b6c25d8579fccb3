#include "hlo/as_written.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <span>
#include <unordered_map>
#include <unordered_set>

#include "hlo/cpu_forms.h"
#include "hlo/rebuilder.h"

namespace systole::hlo {
namespace {

// A set of what XLA may find a value to be, once it has simplified the ops that only move data.
using Origins = unsigned;
// A constant, or converted from a mask or from integers.
constexpr Origins kLiteral = 1;
constexpr Origins kProduct = 2;
// The result of a division, a root, an exponential or the like.
constexpr Origins kFunction = 4;
constexpr Origins kAny = kLiteral | kProduct | kFunction;

struct Rule {
  // An operand with one of these origins is hidden.
  Origins hides = 0;
  // The results' origins. Without them, they are those of the operands.
  std::optional<Origins> gives;
};

bool is_function(std::string_view name) {
  static const auto& names = *new std::unordered_set<std::string_view>{
      // clang-format off
      "atan2", "cosine", "exponential", "exponential_minus_one", "log", "log_plus_one", "logistic",
      "power", "rsqrt", "sine", "sqrt", "tan", "tanh"
      // clang-format on
  };
  return names.contains(name) ||
         (name.starts_with("chlo.") && name != "chlo.top_k" && name != "chlo.next_after");
}

bool adds(const Instruction& instruction) {
  return !instruction.regions.empty() &&
         std::ranges::count(instruction.regions[0].instructions, "add", &Instruction::name) > 0;
}

// XLA makes a plain product of a contraction that has nothing to sum.
bool multiplies(const Instruction& instruction, const Values& operands) {
  if (instruction.name == "dot_general")
    return product(pick(operands[0].dims(), instruction.attributes.lists[2])) == 1;
  if (instruction.name == "convolution") return operands[1].numel() == operands[1].size(-1);
  return instruction.name == "multiply";
}

bool compares(const Instruction& instruction, std::string_view direction) {
  return instruction.name == "compare" &&
         instruction.attributes.text.find(concat(" ", direction, ">")) != std::string::npos;
}

Rule rule_for(const Instruction& instruction, const Values& operands) {
  const std::string_view name = instruction.name;
  if (name == "constant" || name == "iota") return {.gives = kLiteral};
  if (name == "while" || name == "func.call") return {.gives = kAny};
  if (operands.empty() || !is_inexact(operands[0].dtype()))
    return name == "convert" ? Rule{.gives = kLiteral} : Rule{};
  if (name == "add" || name == "subtract") return {kAny, 0};
  if (multiplies(instruction, operands)) return {kLiteral | kFunction, kProduct};
  if (name == "divide") return {kLiteral | kFunction, kFunction};
  if (is_function(name) || (name == "abs" && is_complex(operands[0].dtype())))
    return {kProduct | kFunction, kFunction};
  // XLA takes abs(x) >= 0 to be true of NaN too.
  if (compares(instruction, "GE") || compares(instruction, "LE")) return {.hides = kLiteral};
  // It merges a sum with the next, and makes a product of the sum of a broadcast.
  if (adds(instruction)) return {kProduct, kProduct | kFunction};
  if (name == "dot_general" || name == "convolution" || name == "optimization_barrier")
    return {.gives = 0};
  return {};
}

class Hider : public Rebuilder {
 public:
  using Rebuilder::Rebuilder;

 protected:
  Values rewrite_body(const Values& parameters) override {
    zero_ = barrier(scalar(f32, 0));
    return Rebuilder::rewrite_body(parameters);
  }

  Values rewrite(const Instruction& instruction, const Values& operands) override {
    if (in_combiner_) return copy(instruction, operands);
    if (const Value same = unchanged_operand(instruction, operands); same.defined()) return {same};
    const Rule rule = rule_for(instruction, operands);
    Values inputs = operands;
    // Hiding a scatter's target would copy an array that is otherwise updated in place.
    for (Value& input : std::span(inputs).subspan(instruction.name == "scatter" ? 1 : 0)) {
      if ((origins_of(input) & rule.hides) != 0) input = hidden(input);
    }
    const Values results = copy_with_regions(instruction, inputs);
    for (const Value& result : results)
      origins_[result.id()] = rule.gives.value_or(inherited(instruction, inputs, result));
    if (const std::optional<double> number = evaluated(instruction, inputs, results[0]))
      numbers_[results[0].id()] = *number;
    return results;
  }

 private:
  Values copy_with_regions(const Instruction& instruction, const Values& operands) {
    if (instruction.regions.empty()) return copy(instruction, operands);
    // XLA lets a loop use a value from outside, but not a reducer or a comparison.
    in_combiner_ = instruction.name != "while";
    Values results = copy(instruction, operands);
    in_combiner_ = false;
    return results;
  }

  // A loop's state may have any origin, since XLA moves constants into loops and unrolls them.
  Origins origins_of(const Value& x) const {
    if (x.id() < zero_.id()) return 0;
    const auto found = origins_.find(x.id());
    return found == origins_.end() ? kAny : found->second;
  }

  // Hiding more than is needed would be right too, but it changes what XLA fuses.
  Origins inherited(const Instruction& instruction, const Values& operands,
                    const Value& result) const {
    const std::string_view name = instruction.name;
    const bool takes_bits = name == "bitcast_convert" || !is_inexact(result.dtype());
    Origins of_any = 0, of_all = kAny;
    for (const Value& x : operands) {
      if (!takes_bits && !is_inexact(x.dtype())) continue;
      of_any |= origins_of(x);
      of_all &= origins_of(x);
    }
    const bool may_keep_one = name == "concatenate" || name == "and" || name == "or" ||
                              (name == "select" && (origins_of(operands[0]) & kLiteral) != 0);
    const Origins literal = (may_keep_one ? of_any : of_all) & kLiteral;
    // No rewrite sees through the rounding to a narrow float.
    const bool rounds = name == "convert" && item_size(result.dtype()) < 4;
    return rounds ? literal : literal | (of_any & ~kLiteral);
  }

  Value hidden(const Value& x) {
    if (!is_inexact(x.dtype()) || is_float8(x.dtype())) return x;
    const Value zero = zero_.to(real_type(x.dtype()));
    Value result = x - (is_complex(x.dtype()) ? complex(zero, zero) : zero);
    origins_[result.id()] = 0;
    return result;
  }

  std::optional<double> number_of(const Value& x) const {
    const auto found = numbers_.find(x.id());
    return found == numbers_.end() ? std::nullopt : std::optional(found->second);
  }

  // The number in each of the result's elements, in the cases that a constant coefficient leads to.
  std::optional<double> evaluated(const Instruction& instruction, const Values& operands,
                                  const Value& result) const {
    const std::string_view name = instruction.name;
    if (name == "constant" && (result.dtype() == f32 || result.dtype() == f64)) {
      const int64_t bits = instruction.attributes.lists[0][0];
      return result.dtype() == f64 ? std::bit_cast<double>(bits)
                                   : std::bit_cast<float>(static_cast<uint32_t>(bits));
    }
    if (name == "broadcast_in_dim" || name == "reshape" || name == "transpose" ||
        (name == "complex" && number_of(operands[1]) == 0)) {
      return number_of(operands[0]);
    }
    if (!compares(instruction, "EQ")) return std::nullopt;
    const std::optional<double> a = number_of(operands[0]), b = number_of(operands[1]);
    return a && b ? std::optional(*a == *b ? 1.0 : 0.0) : std::nullopt;
  }

  // XLA could not drop the multiplication by a hidden `alpha=1`, so that is done here.
  Value unchanged_operand(const Instruction& instruction, const Values& operands) const {
    const std::string_view name = instruction.name;
    if (name == "multiply" && number_of(operands[0]) == 1) return operands[1];
    if ((name == "multiply" || name == "divide") && number_of(operands[1]) == 1) return operands[0];
    if (name == "select" && number_of(operands[0]))
      return operands[number_of(operands[0]) == 1 ? 1 : 2];
    return {};
  }

  Value zero_;
  bool in_combiner_ = false;
  // By the Id in the new function.
  std::unordered_map<Id, Origins> origins_;
  std::unordered_map<Id, double> numbers_;
};

}  // namespace

Function as_written(const Function& function) { return Hider(function).rebuild(); }

}  // namespace systole::hlo
