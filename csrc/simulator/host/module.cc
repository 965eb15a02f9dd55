// The extension module jax_fa4._simulator._native.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "host/handler.h"
#include "host/process.h"
#include "instructions/calibrated_forms.h"

namespace py = pybind11;

namespace simulator {
namespace {

void configure(int sm_count, uint64_t seed, uint32_t relaxed, bool keeps_reports,
               std::vector<std::string> traced) {
  Process::instance().configure({sm_count, seed, relaxed, keeps_reports, std::move(traced)});
}

py::tuple take_report() {
  Report report = Process::instance().take_report();
  py::list events;
  for (const Event& e : report.events) {
    events.append(py::make_tuple(e.opcode, e.line, e.launch, e.cluster, e.block, e.warp, e.column,
                                 e.agent, e.epoch, py::tuple(py::cast(e.known))));
  }
  auto tuple = [](const Dim3& size) { return py::make_tuple(size[0], size[1], size[2]); };
  py::list launches;
  for (const LaunchRecord& launch : report.launches) {
    py::list parameters;
    for (const std::string& bytes : launch.parameters) parameters.append(py::bytes(bytes));
    launches.append(py::make_tuple(launch.kernel, tuple(launch.blocks), tuple(launch.threads),
                                   tuple(launch.cluster), launch.dynamic_shared_bytes, parameters));
  }
  auto [flops, special_functions, bytes] = report.work;
  return py::make_tuple(report.instructions, report.forms, events, launches,
                        py::make_tuple(flops, special_functions, bytes));
}

}  // namespace
}  // namespace simulator

PYBIND11_MODULE(_native, module) {
  using namespace simulator;
  module.attr("RULES") =
      py::tuple(py::cast(std::vector(std::begin(kRuleNames), std::end(kRuleNames))));
  module.attr("CALIBRATED_FORMS") = py::frozenset(py::cast(kCalibratedForms));
  module.def("cpu_handler", [] { return py::capsule(cpu_handler()); });
  module.def("gpu_handler", [] { return py::capsule(gpu_handler()); });
  module.def("configure", configure);
  module.def("take_report", take_report);
}
