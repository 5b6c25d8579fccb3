#pragma once

#include "distributed/group.h"

namespace systole::distributed {

// Records a collective in the graph that the thread is capturing, and returns its result.
at::Tensor add_to_graph(Group& group, const std::string& description, const Collective& collective,
                        const at::Tensor& input);

}  // namespace systole::distributed
