#pragma once

#include <pybind11/pybind11.h>

namespace systole::python {

// The parts of the c10d backend, for `torch_tpu._distributed` to put together.
void bind_distributed(pybind11::module_& module);

}  // namespace systole::python
