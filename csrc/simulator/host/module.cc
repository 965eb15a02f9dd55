// The extension module jax_fa4._simulator._native.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "host/handler.h"
#include "host/process.h"

namespace py = pybind11;

namespace simulator {
namespace {

void configure(int sm_count, uint64_t seed, uint32_t relaxed, std::vector<std::string> traced) {
  Process::instance().configure({sm_count, seed, relaxed, std::move(traced)});
}

py::tuple take_report() {
  Report report = Process::instance().take_report();
  py::list events;
  for (const Event& e : report.events) {
    events.append(py::make_tuple(e.opcode, e.line, e.launch, e.cluster, e.block, e.warp, e.column,
                                 e.agent, e.epoch, py::tuple(py::cast(e.known))));
  }
  return py::make_tuple(report.instructions, report.forms, events);
}

}  // namespace
}  // namespace simulator

PYBIND11_MODULE(_native, module) {
  using namespace simulator;
  module.attr("RULES") = py::tuple(py::cast(std::vector(std::begin(kRuleNames), std::end(kRuleNames))));
  module.def("ffi_handler", [] { return py::capsule(ffi_handler()); });
  module.def("configure", configure);
  module.def("take_report", take_report);
}
