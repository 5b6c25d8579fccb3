#include "target/cpu/kernel_choice.h"

#include "lowering/index/scatter.h"
#include "target/cpu/copies.h"
#include "target/cpu/kernel_calls.h"
#include "target/cpu/kernels/moving.h"
#include "target/cpu/kernels/reducing.h"
#include "target/cpu/products.h"
#include "target/cpu/sized_forms.h"

namespace systole::target::cpu {
namespace {

using namespace hlo;

// XLA's own loop over fewer elements is as fast as a call.
constexpr int64_t kLeastElements = 1024, kLeastRun = 8;

// The ops in the region that combines two elements.
std::vector<Opcode> formula_of(const Instruction& instruction) {
  std::vector<Opcode> opcodes;
  for (const Instruction& inner : instruction.regions[0].instructions)
    opcodes.push_back(inner.opcode);
  return opcodes;
}

bool adds(const Instruction& instruction) {
  return formula_of(instruction) == std::vector{Opcode::add};
}

class ReductionChooser final : public StridedRebuilder {
 public:
  using StridedRebuilder::StridedRebuilder;

 private:
  Values rewrite(const Instruction& instruction, const Values& operands) override {
    if (instruction.hint != kStages || operands[0].numel() < kLeastStagedElements)
      return follow(instruction, operands);
    const Dims& dims = attributes_of<attr::Reduce>(instruction).dims;
    const Value& x = operands[0];
    const Strided in_place = view(x);
    Value result;
    if (is_in_memory(in_place.base) && in_place.base.dtype() == f32)
      result = by_kernel(in_place, dims, adds(instruction));
    if (!result.defined()) {
      // One short stage takes in the formula, so that only a part of its size has to be stored.
      const auto combine = [&](const Value& a, const Value& b) {
        return run(instruction.regions[0], {a, b})[0];
      };
      const Value folded = folded_once(x, operands[1], dims, combine, kMostPieces);
      if (folded.defined()) result = by_kernel(Strided::dense(folded), dims, adds(instruction));
    }
    return result.defined() ? Values{result} : follow(instruction, operands);
  }

  Value by_kernel(const Strided& x, const Dims& dims, bool sums) {
    const Dims others = drop(range(std::ssize(x.dims)), dims), order = x.memory_order(others);
    Fold fold{sums,
              false,
              x.offset,
              1,
              x.axes(pick(others, order)),
              x.axes(pick(dims, x.memory_order(dims)))};
    fold.keeps_runs = !fold.kept.empty() && fold.kept.back().stride == 1;
    Axes& with_run = fold.keeps_runs ? fold.kept : fold.reduced;
    if (with_run.empty() || with_run.back().stride != 1 || with_run.back().size < kLeastRun ||
        size_of(fold.reduced) < kLeastRun)
      return {};
    fold.width = with_run.back().size;
    with_run.pop_back();
    const Type stored{f32, pick(x.sizes(), pick(others, order))};
    return permuted(call_kernel(Kernel::fold, {x.base}, stored, fold.numbers()),
                    inverse_permutation(order));
  }

  static constexpr int64_t kMostPieces = 4;
};

class KernelChooser final : public StridedRebuilder {
 public:
  using StridedRebuilder::StridedRebuilder;

 private:
  Values rewrite_body(const Values& parameters) override {
    return copied_where_faster(Rebuilder::rewrite_body(parameters));
  }

  Values rewrite(const Instruction& instruction, const Values& operands) override {
    if (instruction.opcode == Opcode::bitcast_convert) {
      const auto found = bitcast_from_.find(operands[0].id());
      if (found != bitcast_from_.end() && found->second.type() == type_of(instruction.results[0]))
        return {found->second};
    }
    Values results = by_kernel(instruction, operands);
    if (!results.empty() && results[0].defined()) return results;
    results = follow(instruction, read_by(instruction, operands));
    if (instruction.opcode == Opcode::bitcast_convert && results[0].rank() == operands[0].rank())
      bitcast_from_[results[0].id()] = operands[0];
    return results;
  }

  Values by_kernel(const Instruction& instruction, const Values& operands) {
    const Type result = type_of(instruction.results[0]);
    switch (instruction.opcode) {
      case Opcode::dot_general:
        return {dot_by_kernel(attributes_of<attr::Dot>(instruction).contraction, operands[0],
                              operands[1], result, *this)};
      case Opcode::convolution:
        return {convolution_by_kernel(attributes_of<attr::Convolution>(instruction), operands[0],
                                      operands[1], result, *this)};
      case Opcode::reduce_window:
        return {running_sums(instruction, operands)};
      case Opcode::scatter:
        return {scatter_rows(instruction, operands[0], operands[1], operands[2])};
      case Opcode::sort:
        return sorted(attributes_of<attr::Sort>(instruction).dim, operands);
      case Opcode::top_k:
        return top(operands[0], result);
      default:
        return {};
    }
  }

  // The elements of a pooling's window are slices of one array, which share a copy. One that is
  // made in a region cannot be used outside it.
  Values read_by(const Instruction& instruction, const Values& operands) {
    if (!reads_all(instruction, operands)) return operands;
    if (instruction.opcode != Opcode::slice || is_in_region()) return copied_where_faster(operands);
    Value& copy = copies_for_slices_[operands[0].id()];
    if (!copy.defined()) copy = copied_if_faster(operands[0]);
    return {copy};
  }

  // False for what takes a part, or is a view itself. XLA leaves a transpose out of a reduction.
  bool reads_all(const Instruction& instruction, const Values& operands) const {
    switch (instruction.opcode) {
      case Opcode::reshape:
        return operands[0].numel() > 0 &&
               !view(operands[0]).reshaped(type_of(instruction.results[0]).dims);
      case Opcode::slice:
        return product(attributes_of<attr::Slice>(instruction).steps) > 1;
      case Opcode::convert:
        return operands[0].dtype() != bf16;
      case Opcode::concatenate:
      case Opcode::dynamic_update_slice:
      case Opcode::pad:
      case Opcode::reduce_window:
      case Opcode::scatter:
      case Opcode::while_loop:
        return true;
      default:
        return traits(instruction.opcode).order == OrderRule::elementwise;
    }
  }

  Value copied_if_faster(const Value& x) const {
    const Strided strided = view(x);
    return is_worth_copying(strided) ? copy_by_kernel(strided).to(x.dtype()) : x;
  }
  Values copied_where_faster(Values all) const {
    for (Value& x : all) x = copied_if_faster(x);
    return all;
  }

  Value running_sums(const Instruction& instruction, const Values& operands) const {
    const Value& x = operands[0];
    if (x.numel() < kLeastElements || !adds(instruction) ||
        (x.dtype() != f32 && x.dtype() != i32 && x.dtype() != i64))
      return {};
    const Window& window = attributes_of<attr::ReduceWindow>(instruction).window;
    const int64_t dim = std::ranges::max_element(window.sizes) - window.sizes.begin(),
                  length = x.size(dim);
    const Dims ones(x.rank(), 1), none(x.rank());
    if (window.sizes != with(ones, dim, length) || window.low != with(none, dim, length - 1) ||
        window.high != none || window.strides != ones || window.dilations != ones ||
        window.input_dilations != ones)
      return {};
    const int64_t outer = product(pick(x.dims(), range(dim)));
    return call_kernel(
        Kernel::running_sums, {copied_if_faster(x)}, x.type(),
        {static_cast<int64_t>(x.dtype()), outer, length, x.numel() / outer / length});
  }

  // A table of bfloat16 comes as its bits, which a kernel does not need.
  Value scatter_rows(const Instruction& instruction, const Value& table, const Value& indices,
                     const Value& updates) {
    constexpr Opcode kBitcast = Opcode::bitcast_convert;
    const Addressing& addressing = attributes_of<attr::Scatter>(instruction).indexing.addressing;
    if (addressing.indexed != Dims{0} || !addressing.batch.empty() || indices.dtype() != i32 ||
        updates.numel() < kLeastElements || updates.numel() < kLeastRun * indices.numel())
      return {};
    const auto found = bitcast_from_.find(table.id());
    const Value x = found != bitcast_from_.end() ? found->second : table;
    const Block& region = instruction.regions[0];
    const std::vector<Opcode> formula = formula_of(instruction);
    const DType summed = formula.empty() ? pred : type_of(region.instructions[0].results[0]).dtype;
    const bool sums =
        adds(instruction) || formula == std::vector{kBitcast, kBitcast, Opcode::add, kBitcast};
    const bool replaces = formula.empty() && region.results[0] == region.parameters[1];
    if (!replaces && !(sums && (summed == f32 || summed == bf16))) return {};
    const RowUpdate update = replaces        ? RowUpdate::replace
                             : summed == f32 ? RowUpdate::add_f32
                                             : RowUpdate::add_bf16;
    const Value result = call_kernel(
        Kernel::scatter_rows, {copied_if_faster(x), indices, copied_if_faster(updates)}, x.type(),
        {static_cast<int64_t>(update), x.size(0), indices.numel(), x.type().bytes() / x.size(0)});
    const Value bits = bitcast(result, table.dtype());
    if (bits.id() != result.id()) bitcast_from_[bits.id()] = result;
    return bits;
  }

  Values sorted(int64_t dim, Values inputs) {
    Value key = inputs[0];
    if (key.numel() < kLeastElements || key.size(dim) < kLeastRun || !is_integer(key.dtype()) ||
        item_size(key.dtype()) < 4)
      return {};
    const DType dtype = item_size(key.dtype()) == 4 ? i32 : i64;
    if (key.dtype() != dtype) key = bitcast(key, dtype) ^ lowest(dtype);
    const int64_t last = key.rank() - 1, length = key.size(dim);
    key = copied_if_faster(permuted(key, join(drop(range(key.rank()), {dim}), {dim})));
    const Value places = move_dim(call_kernel(Kernel::order_rows, {key}, {i32, key.dims()},
                                              {item_size(dtype), key.numel() / length, length}),
                                  last, dim);
    for (Value& input : inputs) input = lowering::take_along(input, dim, places);
    return inputs;
  }

  Values top(const Value& x, const Type& result) const {
    if (x.numel() < kLeastElements || result.numel() == 0 || x.dtype() != f32) return {};
    const Value all = copied_if_faster(x);
    const Value places = call_kernel(Kernel::find_top, {all}, {i32, result.dims},
                                     {x.numel() / x.size(-1), x.size(-1), result.dims.back()});
    return {lowering::take_along(all, x.rank() - 1, places), places};
  }

  std::unordered_map<Id, Value> bitcast_from_, copies_for_slices_;
};

}  // namespace

Function with_reduction_kernels(const Function& function) {
  return ReductionChooser(function).rebuild();
}

Function with_kernels(const Function& function) {
  return with_counted_work(KernelChooser(function).rebuild());
}

}  // namespace systole::target::cpu
