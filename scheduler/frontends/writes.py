"""Which calls must really write in place. The others give a new value, which passes handle best."""

from collections import defaultdict
from collections.abc import Hashable

from scheduler.frontends.graph import Graph, Node

_STATISTICS = {"aten.batch_norm": slice(3, 5), "aten.instance_norm": slice(3, 5)}
_UPDATES_THEM = 5  # The argument that says so.


class Writes:
    def __init__(self, graph: Graph) -> None:
        self.calls: set[Node] = set()
        self.memory: set[Hashable] = set()  # All that those calls write, and running statistics.
        last_use = {operand: at for at, node in enumerate(graph.calls) for operand in node.operands()}
        last_use |= dict.fromkeys(graph.results, len(graph.calls))
        # How long some tensor that exists by now still looks at each memory.
        seen_until: dict[Hashable, float] = defaultdict(
            int, {node.memory: float("inf") for node in graph.sources}
        )
        for at, node in enumerate(graph.calls):
            if node.is_in_place and seen_until[node.memory] > at:
                self.calls.add(node)
                self.memory.add(node.memory)
            if node.op in _STATISTICS and node.arguments[_UPDATES_THEM]:
                self.memory.update(each.memory for each in node.arguments[_STATISTICS[node.op]] if each)
            seen_until[node.memory] = max(seen_until[node.memory], last_use.get(node, 0))
