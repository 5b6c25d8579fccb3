#pragma once

#include <optional>
#include <variant>

#include "hlo/reduction.h"

// What an instruction needs besides its operands: one struct for each op that needs anything.
namespace systole::hlo {

struct PrecisionConfig {
  // False for operands that one pass holds exactly, since more passes buy nothing.
  bool matters = true;
  // Empty until the function is inlined into a program, which has the user's setting.
  std::optional<Precision> chosen = {};
};

// The dimension numbers that gather and scatter share.
struct Indexing {
  Addressing addressing;
  // The dimensions of the result, or of the updates, that are taken whole from the operand.
  Dims window_dims;
  int64_t index_vector_dim;
};

// The chips that take part in a collective together, `size` in each group.
struct ReplicaGroups {
  // Which of the program's process groups it is for, or kAllChips.
  int64_t slot, size;
  // These are set as the program is printed (hlo/collectives.h). The groups' members follow each
  // other, by their places among the program's chips.
  Dims members = {};
  int64_t channel = 0;
};
inline constexpr int64_t kAllChips = -1;

enum class Comparison : uint8_t { eq, ne, lt, le, gt, ge };
enum class FftKind : uint8_t { forward, inverse, real_forward, real_inverse };

namespace attr {

// clang-format off
struct AllGather { int64_t dim; ReplicaGroups groups; };
struct AllReduce { ReplicaGroups groups; };
struct AllToAll { int64_t split_dim, concat_dim; ReplicaGroups groups; };
struct Broadcast { Dims mapping; };
struct Call { std::string callee; };
struct Cholesky { bool lower; };
struct Compare { Comparison direction; bool is_signed; };
struct Concatenate { int64_t dim; };
// A scalar: an integer's value, or the bits of an f32 or f64.
struct Constant { DType dtype; int64_t bits; };
// The window's sizes are those of the kernel, and are not read from here.
struct Convolution { Window window; Groups groups; PrecisionConfig precision; };
struct CustomCall { std::string target, config; };
struct Dot { Contraction contraction; PrecisionConfig precision; };
struct DynamicSlice { Dims sizes; };
struct Fft { FftKind kind; int64_t length; };
// Through XLA's foreign function interface. In place, the first operand's buffer is the result's.
struct ForeignCall { std::string target; Dims numbers; bool is_in_place; };
struct Gather { Indexing indexing; Dims slice_sizes; };
struct Iota { int64_t dim; };
struct Pad { Dims low, high, interior; };
struct Reduce { Dims dims; };
struct ReduceScatter { int64_t dim; ReplicaGroups groups; };
struct ReduceWindow { Window window; };
struct Reverse { Dims dims; };
struct Scatter { Indexing indexing; };
struct Slice { Dims starts, limits, steps; };
struct Sort { int64_t dim; };
struct TopK { int64_t k; };
struct Transpose { Dims permutation; };
struct TriangularSolve { bool lower; };
// clang-format on

using Any = std::variant<AllGather, AllReduce, AllToAll, Broadcast, Call, Cholesky, Compare,
                         Concatenate, Constant, Convolution, CustomCall, Dot, DynamicSlice, Fft,
                         ForeignCall, Gather, Iota, Pad, Reduce, ReduceScatter, ReduceWindow,
                         Reverse, Scatter, Slice, Sort, TopK, Transpose, TriangularSolve>;

}  // namespace attr

struct Attributes : attr::Any {
  using attr::Any::variant;
};

// Attributes never change once they are made, so the copies of an instruction share them.
AttributesPtr share(Attributes&& attributes);

// `Kind` must be the struct of the instruction's op.
template <class Kind>
const Kind& attributes_of(const Instruction& instruction) {
  return std::get<Kind>(*instruction.attributes);
}

// The number in a constant of f32 or f64.
double float_value(const attr::Constant& constant);
// Null unless the instruction is a dot or a convolution.
const PrecisionConfig* precision_of(const Instruction& instruction);
// Has no effect unless the instruction has a precision that is not chosen yet.
void choose_precision(Instruction& instruction, Precision precision);

// Appends them as MLIR has them between an op's braces.
void print_attributes(const Attributes& attributes, std::string& text);

}  // namespace systole::hlo
