#include <pybind11/chrono.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/device/common.h"
#include "distributed/backend.h"
#include "distributed/group.h"
#include "distributed/startup.h"
#include "python/bindings.h"

namespace systole::python {
namespace {

using namespace distributed;
using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using StorePtr = c10::intrusive_ptr<c10d::Store>;

// All that a backend needs but its transport.
struct GroupSetup {
  Membership membership;
  Duration timeout;
  bool is_world;

  BackendPtr over(std::unique_ptr<Transport> transport) const {
    return make_backend(membership, std::move(transport), timeout, is_world);
  }
};

std::pair<int, Dims> as_pair(const pjrt::Chip& chip) { return {chip.id, chip.coordinates}; }

}  // namespace

void bind_distributed(py::module_& module) {
  py::class_<Watchdog, std::shared_ptr<Watchdog>>(module, "Watchdog", py::module_local())
      .def(py::init(
          [](StorePtr store, int rank, int world_size, Duration timeout, bool on_rank_zero) {
            const py::gil_scoped_release released;
            return Watchdog::start(adapt_store(std::move(store)),
                                   {rank, world_size, timeout, on_rank_zero});
          }))
      .def("leave",
           torch::wrap_pybind_function_no_gil([](Watchdog& watchdog, const std::string& exception) {
             watchdog.leave(exception);
           }));
  py::class_<GroupSetup>(module, "GroupSetup", py::module_local())
      .def(py::init([](std::shared_ptr<Watchdog> watchdog, std::string name, Dims ranks,
                       int position, Duration timeout, bool is_world) {
        return GroupSetup{
            {std::move(name), std::move(ranks), position, std::move(watchdog)}, timeout, is_world};
      }))
      .def("open_together", torch::wrap_pybind_function_no_gil([](const GroupSetup& group) {
             open_together(group.membership, group.timeout);
           }))
      .def("wait_for_chips", torch::wrap_pybind_function_no_gil([](const GroupSetup& group) {
             wait_for_chips(group.membership, group.timeout);
           }))
      // Without a Gloo group, it has no peers.
      .def("over_xla",
           [](const GroupSetup& group, std::shared_ptr<World> world, std::optional<BackendPtr> gloo,
              Dims gloo_ranks) {
             auto host = gloo ? gloo_transport(group.membership, *gloo, std::move(gloo_ranks))
                              : absent_transport();
             return group.over(xla_transport(group.membership, std::move(world), std::move(host)));
           })
      .def("over_gloo", [](const GroupSetup& group, BackendPtr gloo) {
        return group.over(
            gloo_transport(group.membership, std::move(gloo), group.membership.ranks));
      });
  py::class_<World, std::shared_ptr<World>>(module, "World", py::module_local())
      .def(py::init([](const std::map<int64_t, std::pair<int, Dims>>& pairs, bool has_peers,
                       pjrt::Options overlap_options) {
        World::Chips chips;
        for (const auto& [rank, chip] : pairs) chips[rank] = {chip.first, chip.second};
        return std::make_shared<World>(std::move(chips), has_peers, std::move(overlap_options));
      }))
      .def("note_group", &World::note_group);
  module.def("enter_spmd_region", torch::wrap_pybind_function_no_gil(enter_spmd_region));
  module.def("leave_spmd_region", torch::wrap_pybind_function_no_gil(leave_spmd_region));
  module.def("note_tracing", [](int change) { Watchdog::tracing += change; });
  module.def("chip", [] { return as_pair(aten::device_at(-1).chip()); }, WithoutGil());
  module.def("chips_of", [](const pjrt::Topology& topology) {
    std::vector<std::pair<int, Dims>> chips;
    for (const pjrt::Chip& chip : topology.chips()) chips.push_back(as_pair(chip));
    return chips;
  });
}

}  // namespace systole::python
