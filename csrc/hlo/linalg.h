#pragma once

#include "hlo/movement.h"

// XLA's linear algebra, on the last two dimensions. No operand may be empty, and operands have the
// same batch dimensions.
namespace systole::hlo::xla {

// At full precision, whatever the user chose for the matmuls of their model.
Value precise_matmul(const Value& a, const Value& b);
// The lower factor. Its diagonal is not positive, or is NaN, where `a` is not positive definite.
Value cholesky(const Value& a);
// Solves `a` x = `b`. It takes a zero on the diagonal for a one.
Value triangular_solve(const Value& a, const Value& b, bool upper);
// The packed factors and the reflectors' scales, as LAPACK's geqrf gives them.
Values qr(const Value& a);
// The eigenvectors and the ascending eigenvalues, by Jacobi's method.
Values eigh(const Value& a, double tolerance);

}  // namespace systole::hlo::xla
