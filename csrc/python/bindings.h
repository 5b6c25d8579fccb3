#pragma once

#include <pybind11/functional.h>
#include <pybind11/stl.h>

namespace systole::python {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// The parts of the c10d backend, for `torch_tpu._distributed` to put together.
void bind_distributed(py::module_& module);
// Compiling for chips that are not there, a script's dry run for them, and filling their cache.
void bind_preflight(py::module_& module);

}  // namespace systole::python
