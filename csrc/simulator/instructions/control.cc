// Branches, exits, register budgets, dependent launch and printf.
#include <cstdio>

#include "instructions/decoder.h"

namespace simulator {
namespace {

Action branch(Decoder& d) {
  d.has("uni");  // Only a promise. The compiler also puts it on branches that some lanes take.
  return [target = d.label()](Warp& warp) { warp.jump(warp.active, target); };
}

Action indexed_branch(Decoder& d) {
  d.has("uni");
  Operand index = d.source(kU32);
  return [index, targets = d.label_table()](Warp& warp) {
    for (int lane : Lanes{warp.active}) {
      uint32_t choice = warp.row(index.row)[lane];
      if (choice >= targets.size()) fail("branch index ", choice, " is out of range");
      warp.jump(1u << lane, targets[choice]);
    }
  };
}

Action exit_thread(Decoder& d) {
  d.has("uni");
  return &Warp::exit_active_lanes;
}

Action trap(Decoder&) {
  return [](Warp&) { fail("the kernel trapped"); };
}

Action sleep(Decoder& d) {
  d.require({"u32"});
  d.source(kU32);
  return [](Warp& warp) { warp.yield_after_failed_poll([] { return "sleep in a loop"; }); };
}

// Launches run one after another, so the wait is over at once; accesses before it are findings.
Action wait_for_prior_grid(Decoder&) {
  return [](Warp& warp) {
    warp.clock.learn(kPriorGrid, 1);
    warp.grid().awaited_prior_grid = true;
  };
}

// Allows the next launch to start early. Its checks assume that it has.
Action launch_dependents(Decoder&) {
  return [](Warp&) {};
}

void check_warpgroup_agrees(Warp& warp, int limit) {
  Warpgroup& group = warp.block.warpgroups[warp.index / kWarpsPerGroup];
  size_t change = group.register_changes[warp.index % kWarpsPerGroup]++;
  if (change == group.register_limits.size()) group.register_limits.push_back(limit);
  if (group.register_limits[change] != limit &&
      warp.grid().settings.enforces(Rule::kWarpgroupRegisters)) {
    fail("this warp asks for ", limit, " registers, and another of its warpgroup for ",
         group.register_limits[change], cite(Rule::kWarpgroupRegisters));
  }
}

Action set_register_limit(Decoder& d) {
  bool grows = d.one_of({"inc", "dec"}) == "inc";
  d.require_sync_aligned();
  d.require({"u32"});
  int limit = d.constant();
  if (limit < 24 || limit > 256 || limit % 8) fail("a thread cannot have ", limit, " registers");
  return [=](Warp& warp) {
    int needed = limit - warp.register_limit;
    if (needed && (needed > 0) != grows) fail("the warp has ", warp.register_limit, " registers");
    check_warpgroup_agrees(warp, limit);
    auto take = [&warp, needed] {
      if (needed > warp.block.spare_registers) return false;
      warp.block.spare_registers -= needed;
      warp.register_limit += needed;
      return true;
    };
    warp.block_until(take, [&warp, needed] {
      return text("wait for ", needed, " more registers per thread, and only ",
                  warp.block.spare_registers, " have been given up: the budget is exceeded");
    });
  };
}

std::string read_string(Warp& warp, uint64_t address) {
  std::string result;
  while (char c = *locate(Space::kGeneric, address++, 1, 1, warp.access(Mode::kRead))) result += c;
  return result;
}

// Formats one conversion, such as %5.2f, and steps `arguments` past its value.
std::string format_one(Warp& warp, int lane, const std::string& conversion, uint64_t& arguments) {
  if (conversion == "%%") return "%";
  bool is_float = std::string_view("feEgG").find(conversion.back()) != std::string_view::npos;
  size_t size = is_float || conversion.find_first_of("lp") != conversion.npos ? 8 : 4;
  arguments = (arguments + size - 1) / size * size + size;
  uint64_t value = 0;
  std::memcpy(&value,
              locate(Space::kGeneric, arguments - size, size, size, warp.access(Mode::kRead), lane),
              size);
  char formatted[128];
  if (is_float) {
    std::snprintf(formatted, sizeof formatted, conversion.c_str(), std::bit_cast<double>(value));
  } else {
    std::snprintf(formatted, sizeof formatted, conversion.c_str(), value);
  }
  return formatted;
}

void print(Warp& warp, int lane, std::string format, uint64_t arguments) {
  std::string line;
  for (size_t start; (start = format.find('%')) != format.npos;) {
    size_t end = format.find_first_not_of("0123456789.+-# lh", start + 1);
    if (end == format.npos || end != format.find_first_of("%cdiuxXpfeEgG", start + 1)) {
      fail("the printf format '", format, "' is not modelled");
    }
    line += format.substr(0, start);
    line += format_one(warp, lane, format.substr(start, end + 1 - start), arguments);
    format.erase(0, end + 1);
  }
  std::fputs((line + format).c_str(), stdout);
  std::fflush(stdout);
}

Action call(Decoder& d) {
  d.has("uni");
  if (d.next_is(ptx::Term::Kind::kList)) d.destination(kU32);
  if (std::string callee = d.name(); callee != "vprintf") d.refuse("a call to " + callee);
  std::vector<Operand> parameters = d.sources(kU64);
  if (parameters.size() != 2) fail("vprintf takes two parameters");
  return [=](Warp& warp) {
    Values formats = warp.read(parameters[0]), arguments = warp.read(parameters[1]);
    for (int lane : Lanes{warp.active}) {
      print(warp, lane, read_string(warp, formats[lane]), arguments[lane]);
    }
  };
}

Action pass_parameter(Decoder& d) {
  Type type = d.type();
  Operand parameter = d.address().base, value = d.source(type);
  return [=](Warp& warp) { warp.write(parameter, warp.read(value)); };
}

}  // namespace

InstructionTable control_instructions() {
  return {
      {"bra", branch},
      {"brx.idx", indexed_branch},
      {"call", call},
      {"exit", exit_thread},
      {"griddepcontrol.launch_dependents", launch_dependents},
      {"griddepcontrol.wait", wait_for_prior_grid},
      {"nanosleep", sleep},
      {"ret", exit_thread},
      {"setmaxnreg", set_register_limit},
      {"st.param", pass_parameter},
      {"trap", trap},
  };
}

}  // namespace simulator
