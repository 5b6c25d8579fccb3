#include "hlo/linalg.h"

#include <algorithm>

#include "base/invariant.h"

namespace systole::hlo::xla {
namespace {

// A result like `a`, and a vector for each matrix.
Values decomposition(const char* name, const Value& a, DType vector, const std::string& options) {
  const Dims dims = join(pick(a.dims(), range(a.rank() - 2)), {std::min(a.size(-2), a.size(-1))});
  return Builder::current().append(
      "custom_call", {a}, {a.type(), {vector, dims}},
      {concat("call_target_name = \"", name, "\", backend_config = \"", options, "\""), {}});
}

}  // namespace

Value precise_matmul(const Value& a, const Value& b) {
  const int64_t rows = a.rank() - 2, columns = a.rank() - 1;
  expect(a.dtype() == b.dtype() && a.size(-1) == b.size(-2), "cannot multiply ", a.type(), " and ",
         b.type());
  return emit("dot_general", {a, b}, {a.dtype(), with(a.dims(), columns, b.size(-1))},
              {"dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [$0], "
               "rhs_batching_dimensions = [$1], lhs_contracting_dimensions = [$2], "
               "rhs_contracting_dimensions = [$3]>, precision_config = "
               "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]",
               {range(rows), range(rows), {columns}, {rows}}});
}

Value cholesky(const Value& a) { return emit("cholesky", {a}, a.type(), {"lower = true", {}}); }

Value triangular_solve(const Value& a, const Value& b, bool upper) {
  return emit("triangular_solve", {a, b}, b.type(),
              {concat("left_side = true, unit_diagonal = false, lower = ", upper ? "false" : "true",
                      ", transpose_a = #stablehlo<transpose NO_TRANSPOSE>"),
               {}});
}

Values qr(const Value& a) { return decomposition("Qr", a, a.dtype(), ""); }

Values eigh(const Value& a, double tolerance) {
  // Read the lower triangle, sort, and stop after 100 sweeps.
  return decomposition("Eigh", a, real_type(a.dtype()), concat("1,1,100,", tolerance));
}

}  // namespace systole::hlo::xla
