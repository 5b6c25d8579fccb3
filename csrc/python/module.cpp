// torch_tpu._C: bindings only. Nothing here is public.
#include <c10/util/ScopeExit.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/device/backward.h"
#include "aten/device/generator.h"
#include "aten/device/running_state.h"
#include "aten/device/snapshot.h"
#include "aten/dispatch/capture.h"
#include "aten/dispatch/control_flow.h"
#include "aten/dispatch/fallback.h"
#include "aten/dispatch/foreach.h"
#include "aten/dispatch/kernel.h"
#include "hlo/float8.h"
#include "lowering/core/jax.h"
#include "observe/costs.h"
#include "observe/dump.h"
#include "observe/metrics.h"
#include "python/bindings.h"
#include "target/cpu/plugin.h"
#include "target/simulated/target.h"
#include "trace/lines.h"
#include "trace/open_ended.h"

namespace systole::python {
namespace {

using execute::Runtime;

using Clock = std::chrono::steady_clock;
// From then on, this thread's waits throw OutOfPatience.
thread_local Clock::time_point deadline = Clock::time_point::max();
struct OutOfPatience : std::exception {};

// Waits without the GIL, and takes it now and then to let Python's signal handlers run.
void wait_interruptibly(const std::function<bool()>& poll) {
  std::optional<py::gil_scoped_release> released;
  if (PyGILState_Check() != 0) released.emplace();
  while (!poll()) {
    if (Clock::now() > deadline) throw OutOfPatience();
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

// So that a count which is read after a step includes all of that step's compiles.
void finish_compiles() {
  if (Runtime* runtime = Runtime::if_open()) runtime->compiler().wait();
}

// Likewise, these include the launches that are queued.
int64_t launch_count() {
  Runtime* const runtime = Runtime::if_open();
  if (runtime == nullptr) return observe::metrics().launches;
  std::list<execute::DeviceLock> locks;
  int64_t queued = 0;
  for (const auto& device : runtime->devices()) {
    queued += std::ranges::count_if(locks.emplace_back(*device).queue().jobs(),
                                    [](const execute::Job& job) { return job.tape != nullptr; });
  }
  return observe::metrics().launches + queued;
}

py::dict metrics() {
  finish_compiles();
  const observe::Metrics& totals = observe::metrics();
  using py::literals::operator""_a;
  return py::dict("compiles"_a = totals.compiles.load(),
                  "compile_seconds"_a = static_cast<double>(totals.compile_nanoseconds) / 1e9,
                  "disk_hits"_a = totals.disk_hits.load(), "launches"_a = launch_count(),
                  "ops"_a = totals.ops.load(), "bytes_to_device"_a = totals.bytes_to_device.load(),
                  "bytes_from_device"_a = totals.bytes_from_device.load(),
                  "splits"_a = totals.splits.load(), "busy_seconds"_a = totals.busy_seconds(),
                  "fallbacks"_a = totals.fallbacks());
}

std::map<std::string, int64_t> cut_counts() {
  std::map<std::string, int64_t> counts;
  for (size_t i = 0; i < trace::kCutKinds; ++i)
    counts[describe(static_cast<trace::Cut>(i))] = observe::metrics().cuts[i];
  return counts;
}

// Does nothing before the plugin is opened.
template <class Function>
auto if_open(Function function) {
  return released([function] {
    if (Runtime* runtime = Runtime::if_open()) std::invoke(function, *runtime);
  });
}

// Nothing can stop a `while_loop` that never ends, so the process leaves it running.
void shut_down(Runtime& runtime) {
  constexpr std::chrono::seconds kPatience(3);
  if (!trace::any_may_never_end()) return runtime.shut_down();
  runtime.compiler().pause();
  const auto restore = c10::make_scope_exit([] { deadline = Clock::time_point::max(); });
  deadline = Clock::now() + kPatience;
  try {
    runtime.shut_down();
  } catch (const OutOfPatience&) {  // NOLINT(bugprone-empty-catch): no one needs its results.
  }
}

// Python's side of explain() and preflight.
struct Explainer final : observe::Listener {
  void missed(observe::Miss& miss) override { miss.users_line = before_compile(miss); }
  void waited(const observe::Waited& event) override {
    if (event.has_cut) after_cut(describe(event.cause));
  }
  void departed(trace::Departures ways) override { after_departure(ways); }

  std::function<std::string(const observe::Miss&)> before_compile;
  std::function<void(const char*)> after_cut;
  std::function<void(int)> after_departure;
};

void bind_targets(py::module_& module) {
  using target::Target;
  constexpr auto kLasting = py::return_value_policy::reference;
  py::class_<Target::Tuning>(module, "Tuning", py::module_local())
      .def_readonly("fewest_rows", &Target::Tuning::fewest_rows)
      .def_readonly("most_tokens_per_pass", &Target::Tuning::most_tokens_per_pass)
      .def_readonly("prefers_transposed_weights", &Target::Tuning::prefers_transposed_weights);
  py::class_<Target>(module, "Target", py::module_local())
      .def_static("named", target::named, kLasting)
      .def_static("of_library", target::of_library, kLasting)
      .def_readonly("name", &Target::name)
      .def_readonly("jax_platforms", &Target::jax_platforms)
      .def_readonly("shares_host", &Target::shares_host)
      .def_readonly("links_processes", &Target::links_processes)
      .def_readonly("tuning", &Target::tuning)
      .def_readonly("options", &Target::options)
      .def_readonly("guest_options", &Target::guest_options)
      .def_property_readonly("runs_mosaic",
                             [](const Target& target) { return target.facts.runs_mosaic; });
  module.def("runs_on", released([] { return &Runtime::get().executor().runs_on; }), kLasting);
  module.def("is_cpu_plugin", target::cpu::is_cpu_plugin);
  module.def("use_arena_in_cpu_plugin", released([] {
               const Runtime& runtime = Runtime::get();
               target::cpu::use_arena(
                   target::simulated::cpu_library(runtime.client()).value_or(runtime.library()));
             }));
}

void bind_settings(py::module_& module) {
  using trace::FallbackPolicy, trace::Mode, trace::Settings;
  py::enum_<Mode>(module, "Mode", py::module_local())
      .value("debug", Mode::debug)
      .value("strict", Mode::strict)
      .value("fused", Mode::fused);
  py::enum_<FallbackPolicy>(module, "FallbackPolicy", py::module_local())
      .value("warn", FallbackPolicy::warn)
      .value("error", FallbackPolicy::error)
      .value("silent", FallbackPolicy::silent);
  py::enum_<hlo::Precision>(module, "Precision", py::module_local())
      .value("DEFAULT", hlo::Precision::fastest)
      .value("HIGH", hlo::Precision::high)
      .value("HIGHEST", hlo::Precision::highest);
  py::class_<Settings>(module, "Settings", py::module_local())
      .def(py::init([](Mode mode, bool check_nan, FallbackPolicy fallback,
                       std::optional<hlo::Precision> precision, bool dynamic_shapes,
                       bool check_padding, const target::Target& lowered_for,
                       const pjrt::Options& options) {
        return Settings{
            mode,
            check_nan,
            fallback,
            precision,
            {trace::CompileSettings::of(lowered_for, options), dynamic_shapes, check_padding}};
      }));
  module.def("publish_settings",
             [](const Settings& for_all, const std::map<int64_t, Settings>& by_number) {
               std::map<trace::ThreadId, Settings> by_thread;
               for (const auto& [number, settings] : by_number) by_thread[{number}] = settings;
               trace::publish_settings(for_all, std::move(by_thread));
             });
  module.def("users_thread", [] { return aten::users_thread().value; });
  module.def("check_compile_options", released([](const pjrt::Options& options) {
               Runtime::get().executor().check_options(options);
             }));
  module.def("set_dump_directory", released([](const std::string& folder) {
               finish_compiles();
               observe::dump_programs_to(folder);
             }));
}

void bind_runtime(py::module_& module) {
  using execute::Platform;
  py::class_<Platform>(module, "Platform", py::module_local())
      .def(py::init())
      .def_readwrite("library", &Platform::library)
      .def_readwrite("device_count", &Platform::device_count)
      .def_readwrite("one_chip", &Platform::one_chip)
      .def_readwrite("client_options", &Platform::client_options)
      .def_readwrite("cache_directory", &Platform::cache_directory)
      .def_readwrite("cache_limit", &Platform::cache_limit)
      .def_readwrite("compile_threads", &Platform::compile_threads)
      .def_readwrite("error", &Platform::error)
      .def_readwrite("advice", &Platform::advice)
      .def_readwrite("before_open", &Platform::before_open)
      .def_readwrite("on_open", &Platform::on_open);
  module.def("configure", Runtime::configure);
  module.def("start_opening", released([] { Runtime::start_opening(); }));
  module.def("open", released([] { Runtime::get(); }));
  module.def("is_open", [] { return Runtime::if_open() != nullptr; });
  module.def("in_forked_child", pjrt::in_forked_child);
  module.def("shut_down", if_open(shut_down));
  module.def("device_count", Runtime::device_count);
  module.def("check_device_index", execute::check_device_index);
  module.def("platform_name", released([] { return Runtime::get().client().platform(); }));
  module.def("platform_version", released([] { return Runtime::get().client().version(); }));
  module.def("device_kind", released([](int index) {
               return Runtime::get().executor().kind(Runtime::get().device(index).handle());
             }));
  module.def("synchronize", released([](c10::DeviceIndex index) {
               c10::impl::getDeviceGuardImpl(aten::kTpu)->synchronizeDevice(index);
             }));
  module.def("cut_for_settings",
             if_open([](Runtime& runtime) { runtime.flush(trace::Cut::settings); }));
  module.def("end_program", released([] { aten::device_at(-1).flush(trace::Cut::program); }));
  module.def("clear_caches", if_open(&Runtime::clear_caches));
  module.def("forget_sizes", if_open(&Runtime::forget_sizes));
  module.def("mark_dynamic", released(aten::mark_dynamic));
  module.def("default_generator", [](c10::DeviceIndex index) {
    return py::reinterpret_steal<py::object>(THPGenerator_Wrap(aten::default_generator(index)));
  });
}

void bind_memory(py::module_& module) {
  using execute::MemoryReport;
  py::class_<MemoryReport>(module, "MemoryReport", py::module_local())
      .def_readonly("tensors", &MemoryReport::tensors)
      .def_readonly("code", &MemoryReport::code)
      .def_readonly("scratch", &MemoryReport::scratch)
      .def_readonly("in_flight", &MemoryReport::in_flight)
      .def_readonly("in_use", &MemoryReport::in_use)
      .def_property_readonly("reserved", &MemoryReport::reserved);
  const auto device = [](int index) -> execute::Device& { return Runtime::get().device(index); };
  module.def("memory_report", released([=](int index) { return device(index).memory_report(); }));
  module.def("memory_limit", released([=](int index) { return device(index).memory().limit(); }));
  module.def("set_memory_limit",
             released([=](int index, int64_t bytes) { device(index).memory().set_limit(bytes); }));
  module.def("set_line_finder", trace::lines::set_finder);
  module.def("tensor_origins", aten::origins_on);
  module.def("program_footprints", released([] {
               std::vector<std::tuple<int64_t, std::string, int64_t, int64_t>> all;
               for (const compile::ProgramPtr& program : Runtime::get().programs().programs()) {
                 all.emplace_back(program->id.value, program->users_line,
                                  program->footprint.scratch, program->footprint.code);
               }
               return all;
             }));
}

void bind_reports(py::module_& module) {
  using observe::Compiled;
  py::class_<Compiled>(module, "Compiled", py::module_local())
      .def_property_readonly("number", [](const Compiled& event) { return event.program.value; })
      .def_readonly("from_disk", &Compiled::from_disk)
      .def_readonly("seconds", &Compiled::seconds);
  using observe::SplitRecord;
  py::class_<SplitRecord>(module, "SplitRecord", py::module_local())
      .def_readonly("count", &SplitRecord::count)
      .def_readonly("cause", &SplitRecord::cause);
  using observe::Miss;
  py::class_<Miss>(module, "Miss", py::module_local())
      .def_property_readonly("number", [](const Miss& miss) { return miss.program.value; })
      .def_property_readonly("cut", [](const Miss& miss) { return describe(miss.cut); })
      .def_readonly("number_changed", &Miss::number_changed)
      .def_readonly("departures", &Miss::departures)
      .def_readonly("options", &Miss::options)
      .def_readonly("ops", &Miss::ops)
      .def_readonly("digests", &Miss::digests)
      .def_readonly("input_types", &Miss::input_types)
      .def_readonly("bounded", &Miss::bounded)
      .def_readonly("unbounded", &Miss::unbounded)
      .def_readonly("results", &Miss::results);
  module.def("observe", [](decltype(Explainer::before_compile) before_compile,
                           decltype(Explainer::after_cut) after_cut,
                           decltype(Explainer::after_departure) after_departure) {
    static auto& explainer = *new Explainer;
    explainer.before_compile = std::move(before_compile);
    explainer.after_cut = std::move(after_cut);
    explainer.after_departure = std::move(after_departure);
    add_listener(explainer);
  });
  module.def("metrics", torch::wrap_pybind_function(metrics));
  module.def("finish_compiles", released(finish_compiles));
  // It keeps the GIL, since a daemon thread could not take that back while the process exits.
  module.def("is_compiling", [] {
    Runtime* const runtime = Runtime::if_open();
    return runtime != nullptr && runtime->compiler().busy();
  });
  module.def("compile_log", [] { return observe::metrics().compile_log(); });
  module.def("split_log", [] {
    std::map<int64_t, SplitRecord> by_number;
    for (const auto& [id, record] : observe::metrics().split_log()) by_number[id.value] = record;
    return by_number;
  });
  module.def("cut_counts", cut_counts);
  using observe::Costs;
  py::class_<Costs::Cost>(module, "Cost", py::module_local())
      .def_readonly("count", &Costs::Cost::count)
      .def_readonly("seconds", &Costs::Cost::seconds);
  py::class_<Costs::Totals>(module, "Costs", py::module_local())
      .def_readonly("waits", &Costs::Totals::waits)
      .def_readonly("fallbacks", &Costs::Totals::fallbacks)
      .def_readonly("idle_seconds", &Costs::Totals::idle_seconds)
      .def_readonly("exact_bytes", &Costs::Totals::exact_bytes)
      .def_readonly("padded_bytes", &Costs::Totals::padded_bytes);
  module.def("costs", [] { return observe::costs().totals(); });
  module.def("registration_problems", aten::registration_problems);
}

void bind_recovery(py::module_& module) {
  using aten::Snapshot, aten::Tensors;
  py::class_<Snapshot>(module, "Snapshot", py::module_local())
      .def("validate",
           released([](Snapshot& snapshot, const Tensors& made) { snapshot.validate(made); }))
      .def("commit", released([](Snapshot& snapshot) { snapshot.commit(); }))
      .def("restore", released([](Snapshot& snapshot) { snapshot.restore(); }));
  module.def("snapshot", released([](const Tensors& tensors) {
               return std::make_unique<Snapshot>(Snapshot::Phase::optimizer, tensors);
             }));
  module.def("raise_if_failed", released(aten::raise_if_failed));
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
                                    bool with_offsets, bool with_collectives) {
               return std::make_unique<CapturedGraph>(function, inputs,
                                                      static_cast<c10::DeviceIndex>(device),
                                                      with_offsets, with_collectives);
             }));
  module.def("capture_text", released(CapturedGraph::text_of));
  module.def("layout_key", [](const Tensors& tensors, bool with_offsets) {
    return py::bytes(aten::layout_key(tensors, with_offsets));
  });
}

void bind_control_flow(py::module_& module) {
  using aten::CapturedBody, aten::Tensors;
  py::class_<CapturedBody>(module, "CapturedBody", py::module_local())
      .def_readonly("writes", &CapturedBody::writes)
      .def_property_readonly("is_random", &CapturedBody::is_random);
  module.def("capture_body", released([](const std::function<Tensors(const Tensors&)>& function,
                                         const Tensors& inputs, int device) {
               return std::make_unique<CapturedBody>(function, inputs,
                                                     static_cast<c10::DeviceIndex>(device));
             }));
  module.def("cond", released(aten::cond));
  module.def("while_loop", released(aten::while_loop));
  module.def("scan", released(aten::scan));
}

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
  module.def("run_donating", released(aten::run_donating));
}

}  // namespace
}  // namespace systole::python

PYBIND11_MODULE(_C, module) {
  namespace python = systole::python;
  systole::set_waiter(python::wait_interruptibly);
  systole::hlo::e4m3fn_saturates = !c10::Float8_e4m3fn(1e6F).isnan();
  systole::aten::register_lowerings();
  systole::aten::register_foreach();
  python::bind_targets(module);
  python::bind_settings(module);
  python::bind_runtime(module);
  python::bind_memory(module);
  python::bind_reports(module);
  python::bind_recovery(module);
  python::bind_capture(module);
  python::bind_control_flow(module);
  python::bind_preflight(module);
  python::bind_jax(module);
  python::bind_distributed(module);
}
