#include "python/preflight.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "aten/dispatch/hollow.h"
#include "compile/compiler.h"
#include "preflight/rehearsal.h"

namespace systole::python {
namespace {

namespace py = pybind11;
using graph::Rehearsal;
using py::literals::operator""_a;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// The bytes of memory that the program needs.
int64_t compile_for(const pjrt::Topology& topology, const std::string& text,
                    const pjrt::Options& options) {
  const pjrt::Footprint footprint = topology.compile(text, options).footprint();
  return footprint.arguments + footprint.outputs - footprint.aliased + footprint.scratch +
         footprint.code;
}

py::dict analyse(const pjrt::Topology& topology, const std::string& text,
                 const pjrt::Options& options, bool serialize) {
  const pjrt::Executable executable = [&] {
    const py::gil_scoped_release released;
    return topology.compile(text, options);
  }();
  const pjrt::Footprint bytes = executable.footprint();
  return py::dict("arguments"_a = bytes.arguments, "outputs"_a = bytes.outputs,
                  "aliased"_a = bytes.aliased, "scratch"_a = bytes.scratch, "code"_a = bytes.code,
                  "costs"_a = executable.costs(),
                  "executable"_a = py::bytes(serialize ? executable.serialize() : ""));
}

py::dict rehearsal_log() {
  const Rehearsal::Log log = Rehearsal::current()->log();
  py::list calls, launches;
  py::dict programs;
  for (const Rehearsal::Call& call : log.calls) {
    py::list results;
    for (const hlo::TypePtr& type : call.fragment->results) results.append(concat(*type));
    calls.append(
        py::make_tuple(call.op, call.site, call.captured, results,
                       graph::standalone_text(*call.fragment, call.words, call.precision)));
  }
  for (const auto& [number, program] : log.programs) {
    programs[py::int_(number)] =
        py::make_tuple(program.text, program.options, program.calls, program.arrays);
  }
  for (const Rehearsal::Launch& launch : log.launches)
    launches.append(py::make_tuple(launch.program, launch.bystanders, launch.tensors));
  return py::dict("calls"_a = calls, "programs"_a = programs, "launches"_a = launches,
                  "skipped_host_ops"_a = aten::skipped_host_ops());
}

}  // namespace

void bind_preflight(py::module_& module) {
  py::class_<pjrt::Topology>(module, "Topology", py::module_local())
      .def(py::init([](const std::string& library, const std::string& name,
                       const pjrt::Options& options, const Dims& host_bounds) {
             return std::make_unique<pjrt::Topology>(pjrt::Plugin::load(library), name, options,
                                                     host_bounds);
           }),
           "library"_a, "name"_a, "options"_a = pjrt::Options(), "host_bounds"_a = Dims())
      .def("compile", compile_for, WithoutGil())
      .def("analyse", analyse)
      .def("device_count", [](const pjrt::Topology& topology) { return topology.devices().size(); })
      .def("kind", &pjrt::Topology::kind)
      .def("attributes", &pjrt::Topology::attributes);

  using Setup = Rehearsal::Setup;
  py::class_<Setup>(module, "Rehearsal", py::module_local())
      .def(py::init())
      .def_readwrite("shapes_only", &Setup::shapes_only)
      .def_readwrite("kind", &Setup::kind)
      .def_readwrite("capacity", &Setup::capacity)
      .def_readwrite("local_options", &Setup::local_options)
      .def_readwrite("locate", &Setup::locate)
      .def_readwrite("on_read", &Setup::on_read)
      .def_readwrite("on_fallback", &Setup::on_fallback);
  module.def("rehearse", [](const Setup& setup) {
    Rehearsal::begin(setup);
    if (setup.shapes_only) aten::hollow_out_host();
  });
  module.def("rehearsal_log", rehearsal_log);

  module.def("library_digest", graph::library_digest);
  module.def("tpu_cache_key", [](const std::string& library, const std::string& kind,
                                 const std::string& text, const pjrt::Options& options) {
    return py::bytes(graph::cache_key(graph::tpu_identity(library, kind), text, options));
  });
  py::class_<graph::DiskCache>(module, "DiskCache", py::module_local())
      .def(py::init<std::string, int64_t>())
      .def("store", &graph::DiskCache::store)
      .def("has", [](graph::DiskCache& cache, const std::string& key) {
        return cache.load(key).has_value();
      });
}

}  // namespace systole::python
