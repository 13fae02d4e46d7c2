#include "cuda/player.h"

#include <algorithm>

#include "cuda/arguments/loop.h"
#include "cuda/runtime/kernel.h"

namespace pk::cuda {
namespace {

constexpr size_t kShortestGraph = 3;  // Launching a graph costs about as much as two kernels.
// Up to twice the rounds between two looks are launched, and do nothing, after a loop has ended. So long
// rounds get a look sooner: this many launches keep the card busy while the host waits for the last look.
constexpr double kMostRoundsBetweenLooks = 16, kLaunchesBetweenLooks = 1024;

// Its operands are the count and, with a rule, the value that is tested. An exit has only its condition.
class LoopLaunch final : public Launch {
 public:
  LoopLaunch(Context& context, LoopPhase phase, const std::optional<StopRule>& rule, uint32_t reason)
      : arguments_{nullptr,
                   nullptr,
                   nullptr,
                   rule ? rule->below : 0,
                   reason,
                   phase,
                   rule ? rule->dtype : DType::Bool},
        kernel_(context, "loop", "loop_step", 1, 1),
        has_rule_(rule.has_value()) {}

  void run(char* const* pointers, char*, const Stream& stream) const override {
    LoopArguments arguments = arguments_;
    if (arguments.phase == LoopPhase::Exit) {
      arguments.value = pointers[0];
    } else {
      arguments.count = reinterpret_cast<int64_t*>(pointers[0]);
      arguments.value = has_rule_ ? pointers[1] : nullptr;
    }
    kernel_.launch(arguments, stream);
  }

  std::string kernel() const override { return kernel_.name(); }

 private:
  LoopArguments arguments_;
  Kernel kernel_;
  bool has_rule_;
};

Script::Call loop_call(Context& context, const Script::Loop& loop, LoopPhase phase, int depth) {
  const std::optional<StopRule> rule = phase == LoopPhase::EndRound ? loop.stop : std::nullopt;
  Script::Call call{
      std::make_shared<LoopLaunch>(context, phase, rule, Halt::kLoopEnded + depth), {loop.count}, {0, 0}, ""};
  if (rule) call.operands.push_back(rule->address);
  return call;
}

Script::Call exit_call(Context& context, const Script::Exit& exit, int depth) {
  const auto launch =
      std::make_shared<LoopLaunch>(context, LoopPhase::Exit, std::nullopt, Halt::kLoopEnded + depth);
  return {launch, {exit.condition}, {0, 0}, ""};
}

bool is_fault(uint32_t reason) { return reason == Halt::kBadIndex || reason == Halt::kBadLabel; }

}  // namespace

// A stretch of calls, or else a loop.
struct Player::Node {
  std::vector<std::pair<Script::Call, int>> calls;  // Each with its step.
  bool is_fixed = false, has_run = false;
  std::unique_ptr<Graph> graph;

  int64_t rounds = 0;
  std::vector<Node> body;
  std::optional<Script::Call> lift_halt;
  std::unique_ptr<Watch> watch;
  int64_t rounds_between_looks = 0;

  // If no loop ends early. It may be too many for an integer.
  double launches() const { return calls.size() + rounds * launches_in_round(); }
  double launches_in_round() const {
    double total = 0;
    for (const Node& node : body) total += node.launches();
    return total;
  }
};

struct Player::Run {
  Context& context;
  char* const* blocks;
  CUstream stream;
  Halt* halt;
  bool is_captured;
  const Poll& poll;

  void run_nodes(std::vector<Node>& nodes) const {
    for (Node& node : nodes) node.calls.empty() ? run_loop(node) : run_stretch(node);
  }

  void launch_calls(const Node& node, Graph* into) const {
    for (const auto& [call, step] : node.calls) call.run(blocks, {stream, halt, step, into});
  }

  void run_stretch(Node& node) const {
    const bool suits_graph = node.is_fixed && node.calls.size() >= kShortestGraph && !is_captured;
    if (!suits_graph || !std::exchange(node.has_run, true)) return launch_calls(node, nullptr);
    if (!node.graph) {
      auto graph = std::make_unique<Graph>(context);
      launch_calls(node, graph.get());
      node.graph = std::move(graph);
    }
    node.graph->launch(stream);
  }

  void run_loop(Node& loop) const {
    const auto lift_halt = [&] {
      if (loop.lift_halt) loop.lift_halt->run(blocks, {stream, halt, 0});
    };
    Watch* const watch = is_captured ? nullptr : loop.watch.get();
    if (watch) watch->forget();
    try {
      for (int64_t round = 1; round <= loop.rounds; ++round) {
        run_nodes(loop.body);
        if (watch && round % loop.rounds_between_looks == 0 &&
            watch->look(halt, stream).reason != Halt::kRunning)
          break;
        poll();
      }
    } catch (...) {
      lift_halt();
      throw;
    }
    lift_halt();
  }
};

Player::Player(std::shared_ptr<StreamOrder> stream_order, const Script& script, std::vector<bool> fixed)
    : stream_order_(std::move(stream_order)), script_(script), fixed_(std::move(fixed)) {
  nodes_ = build(0, script_.steps().size(), 0, false);
  if (!can_halt_) return;
  const OutsideCapture outside;
  const OwnStream stream;
  halt_.emplace(stream_order_, sizeof(Halt), stream);
  PK_CUDA(cuMemsetD8Async, on_device(halt()), 0, sizeof(Halt), stream);
  stream_order_->end_use(stream);
}

// The launches may hold a sparse matrix, whose memory does not know of our runs.
Player::~Player() {
  clean_up(context(), [&] { stream_order_->begin_use(context().housekeeping()); });
}

std::vector<Player::Node> Player::build(size_t first, size_t end, int depth, bool may_be_skipped) {
  std::vector<Node> nodes;
  for (size_t step = first; step < end;) {
    if (const auto* call = std::get_if<Script::Call>(&script_.steps()[step])) {
      if (call->launch->checks_indices() && !fault_watch_) fault_watch_.emplace(context()), can_halt_ = true;
      append(nodes, *call, step++);
      continue;
    }
    if (const auto* exit = std::get_if<Script::Exit>(&script_.steps()[step])) {
      append(nodes, exit_call(context(), *exit, depth - 1), step++);
      continue;
    }
    const auto& loop = std::get<Script::Loop>(script_.steps()[step]);
    append(nodes, loop_call(context(), loop, LoopPhase::Begin, depth), step);
    Node node;
    node.rounds = loop.rounds;
    const bool may_end_early = loop.stop || loop.has_exit;
    node.body = build(step + 1, loop.end, depth + 1, may_be_skipped || may_end_early);
    append(node.body, loop_call(context(), loop, LoopPhase::EndRound, depth), step);
    if (may_end_early) {
      node.lift_halt = loop_call(context(), loop, LoopPhase::End, depth);
      can_halt_ = true;
    }
    node.rounds_between_looks = static_cast<int64_t>(
        std::clamp(kLaunchesBetweenLooks / node.launches_in_round(), 1.0, kMostRoundsBetweenLooks));
    // The first look sees nothing, so a loop that is over before its second has no use for one.
    if ((may_end_early || may_be_skipped) && node.rounds > 2 * node.rounds_between_looks)
      node.watch = std::make_unique<Watch>(context());
    nodes.push_back(std::move(node));
    step = loop.end;
  }
  return nodes;
}

void Player::append(std::vector<Node>& nodes, Script::Call call, size_t step) {
  const bool is_fixed = call.launch->joins_graphs() && fixed_.at(call.workspace.block) &&
                        std::all_of(call.operands.begin(), call.operands.end(),
                                    [&](const Address& at) { return fixed_.at(at.block); });
  if (nodes.empty() || nodes.back().calls.empty() || nodes.back().is_fixed != is_fixed)
    nodes.emplace_back().is_fixed = is_fixed;
  nodes.back().calls.emplace_back(std::move(call), static_cast<int>(step));
}

void Player::run(char* const* blocks, CUstream stream, const Poll& poll) {
  const bool is_captured = is_capturing(stream);
  // Nobody looks between a graph's launches, so each must start afresh.
  if (is_captured && fault_watch_)
    LoopLaunch(context(), LoopPhase::Resume, std::nullopt, 0).run(blocks, nullptr, {stream, halt()});
  Run{context(), blocks, stream, halt(), is_captured, poll}.run_nodes(nodes_);
  // This run is already in the stream, so waiting for the one before it leaves the card busy.
  if (is_captured || !fault_watch_) return;
  const Halt seen = fault_watch_->look(halt(), stream);
  if (!is_fault(seen.reason) && !is_fault(seen.unreported)) return;
  stream_order_->end_use(stream);
  synchronize();
}

void Player::synchronize() {
  stream_order_->wait();
  if (fault_watch_) raise_fault();
}

void Player::raise_fault() {
  const OutsideCapture outside;
  const OwnStream stream;
  Halt seen;
  download(&seen, halt_->data(), sizeof seen, stream);
  fault_watch_->forget();
  if (!is_fault(seen.reason)) seen.reason = seen.unreported;
  if (!is_fault(seen.reason)) return;
  PK_CUDA(cuMemsetD8Async, on_device(halt()), 0, sizeof(Halt), stream);
  PK_CUDA(cuStreamSynchronize, stream);
  throw ValueError(std::get<Script::Call>(script_.steps().at(seen.step)).label.c_str(), ": ",
                   out_of_range(seen.reason == Halt::kBadLabel ? "label" : "index", seen.index, seen.position,
                                seen.limit, seen.wraps));
}

}  // namespace pk::cuda
