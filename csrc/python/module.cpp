// torch_tpu._C: bindings only. Nothing here is public.
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/device/generator.h"
#include "aten/device/mode.h"
#include "aten/device/running_state.h"
#include "aten/device/snapshot.h"
#include "aten/dispatch/capture.h"
#include "aten/dispatch/foreach.h"
#include "aten/dispatch/kernel.h"
#include "aten/host_ops/convolution.h"
#include "preflight/rehearsal.h"
#include "python/distributed.h"
#include "python/jax.h"
#include "python/preflight.h"

namespace systole::python {
namespace {

namespace py = pybind11;
using aten::settings;
using graph::Runtime;

// Waits without the GIL, and takes it now and then to let Python's signal handlers run.
void wait_interruptibly(const std::function<bool()>& poll) {
  std::optional<py::gil_scoped_release> released;
  if (PyGILState_Check() != 0) released.emplace();
  while (!poll()) {
    if (Py_IsInitialized() == 0) continue;
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() == 0) continue;
    python_error error;
    error.persist();
    throw std::move(error);
  }
}

template <class Function>
auto released(Function function) {
  return torch::wrap_pybind_function_no_gil(std::move(function));
}

py::dict metrics() {
  const graph::Metrics& totals = graph::metrics();
  using py::literals::operator""_a;
  return py::dict("compiles"_a = totals.compiles.load(),
                  "compile_seconds"_a = static_cast<double>(totals.compile_nanoseconds) / 1e9,
                  "disk_hits"_a = totals.disk_hits.load(), "launches"_a = totals.launches.load(),
                  "ops"_a = totals.ops.load(), "bytes_to_device"_a = totals.bytes_to_device.load(),
                  "bytes_from_device"_a = totals.bytes_from_device.load(),
                  "splits"_a = totals.splits.load(), "fallbacks"_a = totals.fallbacks());
}

std::map<std::string, int64_t> cut_counts() {
  std::map<std::string, int64_t> counts;
  for (size_t i = 0; i < graph::metrics().cuts.size(); ++i)
    counts[describe(static_cast<graph::Cut>(i))] = graph::metrics().cuts[i];
  return counts;
}

void forget_sizes() {
  if (Runtime* runtime = Runtime::if_open()) {
    for (const auto& device : runtime->devices()) graph::Device::Recorder(*device).forget_sizes();
  }
}

void shut_down() {
  Runtime* runtime = Runtime::if_open();
  if (runtime == nullptr) return;
  for (const auto& device : runtime->devices()) device->shut_down();
  runtime->compiler().wait();
}

template <class T>
void bind_setting(py::module_& module, const std::string& name, std::atomic<T>& setting) {
  module.def(("get_" + name).c_str(), [&setting] { return setting.load(); });
  module.def(("set_" + name).c_str(), [&setting](T value) { setting = value; });
}

void bind_settings(py::module_& module) {
  py::enum_<aten::Mode>(module, "Mode", py::module_local())
      .value("debug", aten::Mode::debug)
      .value("strict", aten::Mode::strict)
      .value("fused", aten::Mode::fused);
  py::enum_<aten::FallbackPolicy>(module, "FallbackPolicy", py::module_local())
      .value("warn", aten::FallbackPolicy::warn)
      .value("error", aten::FallbackPolicy::error)
      .value("silent", aten::FallbackPolicy::silent);
  py::enum_<lowering::Target>(module, "Target", py::module_local())
      .value("cpu", lowering::Target::cpu)
      .value("cuda", lowering::Target::gpu)
      .value("tpu", lowering::Target::tpu);
  py::enum_<hlo::Precision>(module, "Precision", py::module_local())
      .value("DEFAULT", hlo::Precision::fastest)
      .value("HIGH", hlo::Precision::high)
      .value("HIGHEST", hlo::Precision::highest);
  bind_setting(module, "mode", settings.mode);
  bind_setting(module, "check_nan", settings.check_nan);
  bind_setting(module, "fallback", settings.fallback);
  bind_setting(module, "target", settings.target);
  bind_setting(module, "dynamic_shapes", graph::bound_settings.enabled);
  bind_setting(module, "poison_padding", graph::bound_settings.poison);
  bind_setting(module, "precision", settings.precision);
  module.def("set_compile_options", released([](const pjrt::Options& options) {
               Runtime::get().programs().set_options(options);
             }));
  module.def("check_compile_options", released([](const pjrt::Options& options) {
               // They are the absent chip's, whose compiler will check them.
               if (graph::Rehearsal::current() != nullptr) return;
               Runtime::get().client().compile(
                   "func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }",
                   options);
               ++graph::metrics().compiles;
             }));
  module.def("set_dump_directory", released([](const std::string& path) {
               Runtime::get().compiler().set_dump_directory(path);
             }));
}

void bind_runtime(py::module_& module) {
  using graph::Platform;
  py::class_<Platform>(module, "Platform", py::module_local())
      .def(py::init())
      .def_readwrite("library", &Platform::library)
      .def_readwrite("device_count", &Platform::device_count)
      .def_readwrite("one_chip", &Platform::one_chip)
      .def_readwrite("client_options", &Platform::client_options)
      .def_readwrite("compile_options", &Platform::compile_options)
      .def_readwrite("dump_directory", &Platform::dump_directory)
      .def_readwrite("cache_directory", &Platform::cache_directory)
      .def_readwrite("cache_limit", &Platform::cache_limit)
      .def_readwrite("error", &Platform::error)
      .def_readwrite("advice", &Platform::advice)
      .def_readwrite("on_open", &Platform::on_open);
  module.def("configure", Runtime::configure);
  module.def("open", released([] { Runtime::get(); }));
  module.def("is_open", [] { return Runtime::if_open() != nullptr; });
  module.def("in_forked_child", pjrt::in_forked_child);
  module.def("shut_down", released([] { shut_down(); }));
  module.def("device_count", Runtime::device_count);
  module.def("check_device_index", graph::check_device_index);
  module.def("platform_name", released([] { return Runtime::get().client().platform(); }));
  module.def("platform_version", released([] { return Runtime::get().client().version(); }));
  module.def("device_kind",
             released([](int index) { return Runtime::get().device(index).kind(); }));
  module.def("synchronize", released([](c10::DeviceIndex index) {
               c10::impl::getDeviceGuardImpl(aten::kTpu)->synchronizeDevice(index);
             }));
  module.def("set_memory_limit", released([](int index, int64_t bytes) {
               Runtime::get().device(index).memory().set_limit(bytes);
             }));
  module.def("cut_for_settings", released([] { aten::flush_all(graph::Cut::settings); }));
  module.def("clear_programs", released([] {
               Runtime::get().programs().clear();
               forget_sizes();
             }));
  module.def("forget_sizes", released([] { forget_sizes(); }));
  module.def("mark_dynamic", released([](const at::Tensor& tensor, int64_t dim, int64_t bound) {
               aten::mark_dynamic(tensor, dim, bound);
             }));
  module.def("default_generator", [](c10::DeviceIndex index) {
    return py::reinterpret_steal<py::object>(THPGenerator_Wrap(aten::default_generator(index)));
  });
}

void bind_reports(py::module_& module) {
  using graph::CompileRecord;
  py::class_<CompileRecord>(module, "CompileRecord", py::module_local())
      .def_readonly("number", &CompileRecord::number)
      .def_readonly("from_disk", &CompileRecord::from_disk)
      .def_readonly("seconds", &CompileRecord::seconds);
  using graph::SplitRecord;
  py::class_<SplitRecord>(module, "SplitRecord", py::module_local())
      .def_readonly("count", &SplitRecord::count)
      .def_readonly("cause", &SplitRecord::cause);
  using graph::Miss;
  py::class_<Miss>(module, "Miss", py::module_local())
      .def_readonly("number", &Miss::number)
      .def_readonly("cut", &Miss::cut)
      .def_readonly("number_changed", &Miss::number_changed)
      .def_readonly("options", &Miss::options)
      .def_readonly("ops", &Miss::ops)
      .def_readonly("digests", &Miss::digests)
      .def_readonly("input_types", &Miss::input_types)
      .def_readonly("bounded", &Miss::bounded)
      .def_readonly("unbounded", &Miss::unbounded)
      .def_readonly("results", &Miss::results);
  module.def("observe", [](decltype(graph::Observer::before_compile) before_compile,
                           decltype(graph::Observer::after_cut) after_cut) {
    graph::observer() = {std::move(before_compile), std::move(after_cut)};
  });
  module.def("metrics", metrics);
  module.def("compile_log", [] { return graph::metrics().compile_log(); });
  module.def("split_log", [] { return graph::metrics().split_log(); });
  module.def("cut_counts", cut_counts);
  module.def("registration_problems", aten::registration_problems);
}

void bind_recovery(py::module_& module) {
  using aten::Snapshot, aten::Tensors;
  py::class_<Snapshot>(module, "Snapshot", py::module_local())
      .def("vet", released([](Snapshot& snapshot) { snapshot.vet(); }))
      .def("commit", released([](Snapshot& snapshot) { snapshot.commit(); }))
      .def("restore", released([](Snapshot& snapshot) { snapshot.restore(); }));
  module.def("snapshot", released([](const Tensors& tensors) {
               return std::make_unique<Snapshot>(Snapshot::Phase::optimizer, tensors);
             }));
  module.def("raise_if_failed",
             released([](const Tensors& tensors) { aten::raise_if_failed(tensors); }));
  module.def("register_cpu_convolutions", aten::register_cpu_convolutions);
  module.def("mark_running_state",
             [](const at::Tensor& tensor) { aten::mark_running_state(tensor); });
}

void bind_capture(py::module_& module) {
  using aten::CapturedGraph, aten::Tensors;
  using Function = std::function<Tensors(const Tensors&)>;
  py::class_<CapturedGraph>(module, "CapturedGraph", py::module_local())
      .def("__call__", released([](const CapturedGraph& graph, const Tensors& inputs) {
             return graph(inputs);
           }));
  module.def("capture", released([](const Function& function, const Tensors& inputs, int device,
                                    bool with_offsets) {
               return std::make_unique<CapturedGraph>(
                   function, inputs, static_cast<c10::DeviceIndex>(device), with_offsets);
             }));
  module.def("capture_text", released([](const Function& function, const Tensors& inputs) {
               return CapturedGraph::text_of(function, inputs);
             }));
  module.def("layout_key", [](const Tensors& tensors, bool with_offsets) {
    return py::bytes(aten::layout_key(tensors, with_offsets));
  });
}

}  // namespace
}  // namespace systole::python

PYBIND11_MODULE(_C, module) {
  namespace python = systole::python;
  systole::graph::set_waiter(python::wait_interruptibly);
  systole::aten::register_lowerings();
  systole::aten::register_foreach();
  python::bind_settings(module);
  python::bind_runtime(module);
  python::bind_reports(module);
  python::bind_recovery(module);
  python::bind_capture(module);
  python::bind_preflight(module);
  python::bind_jax(module);
  python::bind_distributed(module);
}
