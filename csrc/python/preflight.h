#pragma once

#include <pybind11/pybind11.h>

namespace systole::python {

// Compiling for chips that are not there, rehearsing a script for them, and filling their cache.
void bind_preflight(pybind11::module_& module);

}  // namespace systole::python
