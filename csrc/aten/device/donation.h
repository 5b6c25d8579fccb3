#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace systole::aten {

// Runs `op` as one op whose results may take over the memory of `donated`. Those tensors then
// raise when they are used, until they are overwritten. One that is only a part of its storage
// is left as it is.
void run_donating(const std::string& name, const std::vector<at::Tensor>& donated,
                  const std::function<std::vector<at::Tensor>()>& op);

}  // namespace systole::aten
