#pragma once

#include <functional>

#include "lowering/core/tensor.h"

namespace systole::lowering::linalg {

// Takes some rows and the number of their group, and multiplies them by that group's matrix.
using GroupProduct = std::function<Value(const Value& rows, const Value& group)>;

// Group g of the rows ends before ends[g]. Rows after the last group give zeros.
Value multiply_by_group(const Value& rows, const Value& ends, int64_t columns,
                        const GroupProduct& multiply);

Value matrix_of(const Value& stacked, const Value& group);

}  // namespace systole::lowering::linalg
