#include "core/timed_script.h"

#include <utility>

namespace pk {

class TimedScript::TimedLaunch final : public Launch {
 public:
  TimedLaunch(std::shared_ptr<const Launch> launch, Stopwatch stopwatch)
      : launch_(std::move(launch)), stopwatch_(std::move(stopwatch)) {}

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    seconds += stopwatch_([&] { launch_->run(pointers, workspace, stream); }, stream);
  }

  bool checks_indices() const override { return launch_->checks_indices(); }
  bool joins_graphs() const override { return false; }
  std::string kernel() const override { return launch_->kernel(); }

  mutable double seconds = 0;

 private:
  std::shared_ptr<const Launch> launch_;
  Stopwatch stopwatch_;
};

TimedScript::TimedScript(const Script& script, const Stopwatch& stopwatch) : script_(script) {
  for (Script::Step& step : script_.steps_)
    if (auto* call = std::get_if<Script::Call>(&step))
      call->launch = launches_.emplace_back(std::make_shared<TimedLaunch>(call->launch, stopwatch));
}

std::vector<double> TimedScript::take_seconds() {
  std::vector<double> seconds;
  for (const auto& launch : launches_) seconds.push_back(std::exchange(launch->seconds, 0));
  return seconds;
}

}  // namespace pk
