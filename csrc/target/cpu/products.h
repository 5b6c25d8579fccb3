#pragma once

#include "hlo/attributes.h"
#include "target/cpu/strided.h"

// `dot_general` and `convolution`, as calls of the one kernel for products.
namespace systole::target::cpu {

using hlo::Value;

// Each returns an undefined value if it leaves the instruction to XLA.
Value dot_by_kernel(const hlo::Contraction& contraction, const Value& a, const Value& b,
                    const Type& result, StridedRebuilder& pass);
Value convolution_by_kernel(const hlo::attr::Convolution& attributes, const Value& x,
                            const Value& kernel, const Type& result, StridedRebuilder& pass);

}  // namespace systole::target::cpu
