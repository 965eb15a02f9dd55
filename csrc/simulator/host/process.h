// What the simulations of one process share: the settings, the report, and decoded programs.
#pragma once

#include <mutex>

#include "host/program.h"

namespace simulator {

class Process {
 public:
  static Process& instance();

  Settings settings();
  void configure(Settings settings);

  // Reports gather until they are taken. Events of different calls never share a launch number.
  void add(Report report);
  Report take_report();

  std::shared_ptr<const Program> load(std::string_view object, std::string_view symbol,
                                      std::string_view ptx);

 private:
  std::mutex mutex_;
  Settings settings_;
  Report report_;
  std::map<std::tuple<std::string, std::string, std::string>, std::shared_ptr<const Program>,
           std::less<>>
      programs_;
};

}  // namespace simulator
