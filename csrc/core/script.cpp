#include "core/script.h"

namespace pk {

void Script::Call::run(char* const* blocks, const Stream& stream) const {
  PointerList pointers(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) pointers[i] = operands[i].in(blocks);
  launch->run(pointers.data(), workspace.in(blocks), stream);
}

void Script::note(const Address& address) { blocks_needed_ = std::max(blocks_needed_, address.block + 1); }

void Script::add_call(Call call) {
  for (const Address& operand : call.operands) note(operand);
  note(call.workspace);
  steps_.push_back(std::move(call));
}

void Script::begin_loop(int64_t rounds, Address count) {
  note(count);
  open_loops_.push_back(steps_.size());
  steps_.push_back(Loop{rounds, count, std::nullopt, steps_.size() + 1});
}

void Script::add_exit(Address condition) {
  if (open_loops_.empty()) throw std::logic_error("add_exit without begin_loop");
  note(condition);
  std::get<Loop>(steps_[open_loops_.back()]).has_exit = true;
  steps_.push_back(Exit{condition});
}

void Script::end_loop(std::optional<StopRule> stop) {
  if (open_loops_.empty()) throw std::logic_error("end_loop without begin_loop");
  if (stop) note(stop->address);
  Loop& loop = std::get<Loop>(steps_[open_loops_.back()]);
  loop.stop = stop;
  loop.end = steps_.size();
  open_loops_.pop_back();
}

}  // namespace pk
