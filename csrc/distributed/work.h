#pragma once

#include "distributed/group.h"

namespace systole::distributed {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// As with NCCL, `wait` and the future only order later ops after the collectives. They block the
// host where the results come through it, or where a timeout is given.
WorkPtr make_work(std::vector<OperationPtr> operations, Tensors outputs);
// Its future holds a list of tensors for each rank, as Gloo's does.
WorkPtr make_work_by_rank(std::vector<OperationPtr> operations, const std::vector<Tensors>& lists);

}  // namespace systole::distributed
