#pragma once

#include <pybind11/pybind11.h>

namespace systole::python {

void bind_jax(pybind11::module_& module);

}  // namespace systole::python
