"""Which calls must really write in place. The others give a new value, which passes handle best."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from scheduler.frontends.graph import Node

_NORMS = ("batch_norm", "instance_norm", "native_batch_norm", "_native_batch_norm_legit")
_KEEP_STATISTICS = {f"aten.{name}" for name in _NORMS}
_STATISTICS, _UPDATES_THEM = slice(3, 5), 5  # Among those ops' arguments.


class Writes:
    """`sources` are the tensors that the calls are given, which outlive them."""

    def __init__(self, sources: Iterable[Node], calls: Sequence[Node], results: Iterable[Node]) -> None:
        self.calls: set[Node] = set()
        # All that those calls write, and running statistics, each with the place of its last write.
        self.memory: dict[Hashable, int] = {}
        self._places = {node: at for at, node in enumerate(calls)}
        last_use = {operand: at for at, node in enumerate(calls) for operand in node.operands()}
        last_use |= dict.fromkeys(results, len(calls))
        self.used: dict[Node, set[int]] = defaultdict(set)  # For a call with several results.
        for node in (each for each in last_use if each.op == "getitem"):
            self.used[node.arguments[0]].add(node.arguments[1])
        # How long some tensor that exists by now still looks at each memory.
        seen_until: dict[Hashable, float] = defaultdict(int, {node.memory: float("inf") for node in sources})
        for at, node in enumerate(calls):
            if node.is_in_place and seen_until[node.memory] > at:
                self.calls.add(node)
                self.memory[node.memory] = at
            if node.op in _KEEP_STATISTICS and node.overload != "no_stats" and node.arguments[_UPDATES_THEM]:
                self.memory |= {each.memory: at for each in node.arguments[_STATISTICS] if each}
            seen_until[node.memory] = max(seen_until[node.memory], last_use.get(node, 0))

    def is_written_after(self, node: Node, memory: Hashable) -> bool:
        return self.memory.get(memory, -1) > self._places[node]
