#include "aten/dispatch/host_placeholders.h"
#include "compile/compiler.h"
#include "preflight/notes.h"
#include "preflight/work.h"
#include "python/bindings.h"
#include "target/tpu/identity.h"

namespace systole::python {
namespace {

using preflight::DryRun, preflight::Notes;
using py::literals::operator""_a;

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

py::dict dry_run_notes(const target::Target& lowered_for) {
  const Notes notes = preflight::notes();
  py::list calls, launches;
  py::dict programs, work;
  for (const Notes::OpCall& call : notes.calls) {
    py::list results;
    for (const hlo::TypePtr& type : call.fragment->results) results.append(concat(*type));
    calls.append(py::make_tuple(
        call.op, call.line.value, call.captured, results,
        compile::standalone_text(*call.fragment, call.words, call.precision, lowered_for),
        preflight::has_loop(call), preflight::products_of(call)));
  }
  for (const auto& [id, program] : notes.programs) {
    programs[py::int_(id.value)] =
        py::make_tuple(program.text, program.options, program.calls, program.arrays);
  }
  for (const Notes::MemoryAtLaunch& launch : notes.launches)
    launches.append(py::make_tuple(launch.program.value, launch.other_bytes, launch.tensor_bytes));
  for (const auto& [id, own] : preflight::work_by_program())
    work[py::int_(id.value)] =
        py::make_tuple(own.flops, own.as_bf16, own.calls_jax, own.collective_bytes);
  return py::dict("calls"_a = calls, "programs"_a = programs, "launches"_a = launches,
                  "work"_a = work, "skipped_host_ops"_a = aten::skipped_host_ops());
}

}  // namespace

void bind_preflight(py::module_& module) {
  py::class_<pjrt::Topology>(module, "Topology", py::module_local())
      .def(py::init([](const std::string& library, const std::string& name,
                       const pjrt::Options& options) {
             return std::make_unique<pjrt::Topology>(pjrt::Plugin::load(library), name, options);
           }),
           "library"_a, "name"_a, "options"_a = pjrt::Options())
      .def("compile", compile_for, WithoutGil())
      .def("analyse", analyse)
      .def("device_count", [](const pjrt::Topology& topology) { return topology.devices().size(); })
      .def("kind", &pjrt::Topology::kind)
      .def("attributes", &pjrt::Topology::attributes);

  py::class_<DryRun>(module, "DryRun", py::module_local())
      .def(py::init())
      .def_readwrite("shapes_only", &DryRun::shapes_only)
      .def_readwrite("kind", &DryRun::kind)
      .def_readwrite("capacity", &DryRun::capacity)
      .def_readwrite("local_options", &DryRun::local_options)
      .def_readwrite("locate", &DryRun::locate)
      .def_readwrite("on_read", &DryRun::on_read)
      .def_readwrite("on_fallback", &DryRun::on_fallback);
  module.def("begin_dry_run", [](const DryRun& dry_run) {
    preflight::begin(dry_run);
    preflight::count_work();
    if (dry_run.shapes_only) aten::use_host_placeholders(preflight::kLargeBytes);
  });
  module.def("dry_run_notes", dry_run_notes);

  module.def("library_digest", target::tpu::library_digest);
  module.def("tpu_cache_key", [](const std::string& library, const std::string& kind,
                                 const std::string& text, const pjrt::Options& options) {
    return py::bytes(compile::cache_key(target::tpu::identity(library, kind), text, options));
  });
  py::class_<compile::DiskCache>(module, "DiskCache", py::module_local())
      .def(py::init<std::string, int64_t>())
      .def("store", &compile::DiskCache::store)
      .def("has", [](compile::DiskCache& cache, const std::string& key) {
        return cache.load(key).has_value();
      });
}

}  // namespace systole::python
