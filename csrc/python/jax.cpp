#include "python/jax.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/device/common.h"
#include "aten/device/donation.h"
#include "lowering/core/jax.h"

namespace systole::python {

namespace py = pybind11;

void bind_jax(py::module_& module) {
  py::class_<Type>(module, "ArrayType", py::module_local())
      .def(py::init([](c10::ScalarType dtype, Dims shape) {
        const std::optional<DType> known = aten::compute_dtype(dtype);
        if (!known) throw py::type_error(concat("the tpu device cannot compute with ", dtype));
        return Type{*known, std::move(shape)};
      }))
      .def_property_readonly("dtype",
                             [](const Type& type) { return aten::torch_dtype(type.dtype); })
      .def_readonly("shape", &Type::dims);
  using lowering::JaxFunction, lowering::JaxRequest;
  py::class_<JaxRequest>(module, "JaxRequest", py::module_local())
      .def_readonly("function", &JaxRequest::function)
      .def_readonly("constants", &JaxRequest::constants)
      .def_readonly("operands", &JaxRequest::operands)
      .def_readonly("runs_mosaic", &JaxRequest::runs_mosaic);
  py::class_<JaxFunction>(module, "JaxFunction", py::module_local())
      .def(py::init([](std::string symbol, std::string text, std::function<std::string()> stand_in,
                       std::vector<Type> results, bool is_checked) {
        return JaxFunction{{std::move(symbol), std::move(text), std::move(stand_in)},
                           std::move(results),
                           is_checked};
      }));
  module.def("set_jax_lowerer",
             [](lowering::JaxLowerer lowerer) { lowering::jax_lowerer() = std::move(lowerer); });
  module.def("run_donating", torch::wrap_pybind_function_no_gil(aten::run_donating));
}

}  // namespace systole::python
