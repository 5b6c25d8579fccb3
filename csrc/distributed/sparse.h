#pragma once

#include "distributed/operations.h"

namespace systole::distributed {

// Each rank ends with the entries of all. The host reads how many each has.
void all_reduce_sparse(Context context, const at::Tensor& tensor, const c10d::ReduceOp& op);

}  // namespace systole::distributed
