// A copy of a script in which each call adds up the time that it takes.
#pragma once

#include "core/script.h"

namespace pk {

// Does the work, which goes on that stream, and returns its seconds.
using Stopwatch = std::function<double(const std::function<void()>& work, const Stream&)>;

class TimedScript {
 public:
  TimedScript(const Script& script, const Stopwatch& stopwatch);

  const Script& script() const { return script_; }
  // For each call, since this was last asked.
  std::vector<double> take_seconds();

 private:
  class TimedLaunch;

  Script script_;
  std::vector<std::shared_ptr<TimedLaunch>> launches_;
};

}  // namespace pk
