#include "hlo/as_written.h"

#include <algorithm>
#include <optional>
#include <span>
#include <unordered_map>

#include "hlo/attributes.h"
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

bool adds(const Instruction& instruction) {
  return !instruction.regions.empty() && std::ranges::count(instruction.regions[0].instructions,
                                                            Opcode::add, &Instruction::opcode) > 0;
}

// XLA makes a plain product of a contraction that has nothing to sum.
bool sums_nothing(const Instruction& contraction, const Values& operands) {
  if (contraction.opcode == Opcode::convolution) return operands[1].numel() == operands[1].size(-1);
  const Dims& summed = attributes_of<attr::Dot>(contraction).contraction.left;
  return product(pick(operands[0].dims(), summed)) == 1;
}

bool compares(const Instruction& instruction, Comparison direction) {
  return instruction.opcode == Opcode::compare &&
         attributes_of<attr::Compare>(instruction).direction == direction;
}

Rule rule_for(const Instruction& instruction, const Values& operands) {
  constexpr Rule kOfProduct{kLiteral | kFunction, kProduct};
  constexpr Rule kOfFunction{kProduct | kFunction, kFunction};
  const bool is_exact = operands.empty() || !is_inexact(operands[0].dtype());
  if (is_exact && instruction.opcode == Opcode::convert) return {.gives = kLiteral};
  // Arithmetic on integers comes out the same however it is rearranged.
  const auto if_inexact = [&](Rule rule) { return is_exact ? Rule{} : rule; };
  switch (traits(instruction.opcode).algebra) {
    case Algebra::literal:
      return {.gives = kLiteral};
    case Algebra::unknown:
      return {.gives = kAny};
    case Algebra::sum:
      return if_inexact({kAny, 0});
    case Algebra::product:
      return if_inexact(kOfProduct);
    case Algebra::quotient:
      return if_inexact({kLiteral | kFunction, kFunction});
    case Algebra::function:
      return if_inexact(kOfFunction);
    case Algebra::magnitude:
      return is_complex(operands[0].dtype()) ? kOfFunction : Rule{};
    case Algebra::comparison:
      // XLA takes abs(x) >= 0 to be true of NaN too.
      return compares(instruction, Comparison::ge) || compares(instruction, Comparison::le)
                 ? if_inexact({.hides = kLiteral})
                 : Rule{};
    case Algebra::contraction:
      return if_inexact(sums_nothing(instruction, operands) ? kOfProduct : Rule{.gives = 0});
    case Algebra::barrier:
      return if_inexact({.gives = 0});
    case Algebra::none:
      break;
  }
  // XLA merges a sum with the next, and makes a product of the sum of a broadcast.
  return adds(instruction) ? if_inexact({kProduct, kProduct | kFunction}) : Rule{};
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
    for (Value& input : std::span(inputs).subspan(instruction.opcode == Opcode::scatter ? 1 : 0)) {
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
    // A reducer or a comparison cannot reach the zero.
    in_combiner_ = !is_control_flow(instruction.opcode);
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
    const Opcode opcode = instruction.opcode;
    const bool takes_bits = opcode == Opcode::bitcast_convert || !is_inexact(result.dtype());
    Origins of_any = 0, of_all = kAny;
    for (const Value& x : operands) {
      if (!takes_bits && !is_inexact(x.dtype())) continue;
      of_any |= origins_of(x);
      of_all &= origins_of(x);
    }
    const bool may_keep_one =
        opcode == Opcode::concatenate || opcode == Opcode::bit_and || opcode == Opcode::bit_or ||
        (opcode == Opcode::select && (origins_of(operands[0]) & kLiteral) != 0);
    const Origins literal = (may_keep_one ? of_any : of_all) & kLiteral;
    // No rewrite sees through the rounding to a narrow float.
    const bool rounds = opcode == Opcode::convert && item_size(result.dtype()) < 4;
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
    const Opcode opcode = instruction.opcode;
    if (opcode == Opcode::constant && (result.dtype() == f32 || result.dtype() == f64))
      return float_value(attributes_of<attr::Constant>(instruction));
    if (opcode == Opcode::broadcast_in_dim || opcode == Opcode::reshape ||
        opcode == Opcode::transpose || (opcode == Opcode::complex && number_of(operands[1]) == 0)) {
      return number_of(operands[0]);
    }
    if (!compares(instruction, Comparison::eq)) return std::nullopt;
    const std::optional<double> a = number_of(operands[0]), b = number_of(operands[1]);
    return a && b ? std::optional(*a == *b ? 1.0 : 0.0) : std::nullopt;
  }

  // XLA could not drop the multiplication by a hidden `alpha=1`, so that is done here.
  Value unchanged_operand(const Instruction& instruction, const Values& operands) const {
    const Opcode opcode = instruction.opcode;
    if (opcode == Opcode::multiply && number_of(operands[0]) == 1) return operands[1];
    if ((opcode == Opcode::multiply || opcode == Opcode::divide) && number_of(operands[1]) == 1)
      return operands[0];
    if (opcode == Opcode::select && number_of(operands[0]))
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
