#include "hlo/linalg.h"

#include <algorithm>

#include "base/invariant.h"
#include "hlo/attributes.h"

namespace systole::hlo::xla {
namespace {

// A result like `a`, and a vector for each matrix.
Values decomposition(const char* name, const Value& a, DType vector, const std::string& options) {
  const Dims dims = join(pick(a.dims(), range(a.rank() - 2)), {std::min(a.size(-2), a.size(-1))});
  return emit_many(Opcode::custom_call, {a}, {a.type(), {vector, dims}},
                   attr::CustomCall{name, options});
}

}  // namespace

Value precise_matmul(const Value& a, const Value& b) {
  const int64_t rows = a.rank() - 2, columns = a.rank() - 1;
  expect(a.dtype() == b.dtype() && a.size(-1) == b.size(-2), "cannot multiply ", a.type(), " and ",
         b.type());
  const Contraction contraction{
      .left = {columns}, .right = {rows}, .left_batch = range(rows), .right_batch = range(rows)};
  return emit(Opcode::dot_general, {a, b}, {a.dtype(), with(a.dims(), columns, b.size(-1))},
              attr::Dot{contraction, {.chosen = Precision::highest}});
}

Value cholesky(const Value& a) {
  return emit(Opcode::cholesky, {a}, a.type(), attr::Cholesky{.lower = true});
}

Value triangular_solve(const Value& a, const Value& b, bool upper) {
  return emit(Opcode::triangular_solve, {a, b}, b.type(), attr::TriangularSolve{.lower = !upper});
}

Values qr(const Value& a) { return decomposition("Qr", a, a.dtype(), ""); }

Values eigh(const Value& a, double tolerance) {
  // Read the lower triangle, sort, and stop after 100 sweeps.
  return decomposition("Eigh", a, real_type(a.dtype()), concat("1,1,100,", tolerance));
}

}  // namespace systole::hlo::xla
