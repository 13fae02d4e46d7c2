"""A command list as a graph of values: what each is made from, and when it is used or may be dropped.

A value is what a whole temporary holds after one write. A write that keeps or reads some of the old
contents, as with `beta`, makes a new value out of the previous one, and uses that up.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from scheduler.ir import Buffer, Command
from scheduler.ir.regions import is_whole, total_bytes
from scheduler.ops.loops import rounds_by_scope
from scheduler.ops.staged import total_of

_OPERATIONS_A_BYTE = 8  # What a processor computes in the time that it moves one.
_OPERATIONS_A_LAUNCH = 1000
_SMALL_SHARE = 64  # A value this many times smaller than its neighbour, such as a mean, is never dropped.
_LONGEST_DEAD_CHAIN = 8  # Of values that are made again only for the sake of a later one.
NEVER = -1


@dataclass(eq=False, slots=True)
class Value:
    """Times are the numbers of commands. A value is there "at" one if it is before that command runs."""

    buffer: Buffer
    nbytes: int
    made_at: int
    previous: "Value | None"
    is_filled: bool  # Every element is written, so it can be copied.
    uses: list[int] = field(default_factory=list)
    operands: Sequence["Value"] = ()  # With `previous`. Empty if its command cannot run again.
    children: list["Value"] = field(default_factory=list)  # Those that have it as an operand.
    end: int = NEVER  # It is kept until then, unless it is dropped.
    deadline: int = NEVER  # The last time at which it can be made again.
    can_outlive_uses: bool = True  # False if a write uses it up, and cannot be given a copy.


class Values:
    """Each list has an entry for each command. Only temporaries have values."""

    def __init__(self, commands: Sequence[Command], workspaces: Sequence[int], may_drop: bool) -> None:
        self.commands, self.workspaces = commands, workspaces
        self.rounds = rounds_by_scope(commands)
        self.times = [_time_of(each) * self.rounds[each.scope] for each in commands]
        self.inputs: list[list[Value]] = []
        self.reads: list[list[Value]] = []  # The inputs, and the previous values of the results.
        self.results: list[list[Value]] = []
        self.loop_reads: list[
            list[Value]
        ] = []  # At either end of a loop: the outer values that it only reads.
        self._follow(_outer_buffers(commands))
        self.all = [value for results in self.results for value in results]
        for value in filter(self._is_only_summed, self.all):
            value.nbytes = value.buffer.dtype.itemsize
        self.in_place = list(map(self._overwritable, range(len(commands))))
        if may_drop:
            self._set_deadlines(_inputs_intact_until(commands))
        self.ending: list[list[Value]] = [[] for _ in commands]
        for value in self.all:
            self.ending[value.end].append(value)

    def _follow(self, outer: dict[int, dict[Buffer, bool]]) -> None:
        """The ends of a loop stand for its body: they read, and the first writes, what the body does."""
        present: dict[Buffer, Value] = {}
        for at, command in enumerate(self.commands):
            bracket = command.row.flow.bracket
            in_body = outer[command.attributes["loop"]] if bracket in ("open", "close") else {}
            read = dict.fromkeys([*(view.buffer for view in command.inputs), *in_body])
            written = dict.fromkeys(out.buffer for out in command.outs)
            written.update((each, None) for each in in_body if in_body[each] and bracket == "open")
            inputs = [present[each] for each in read if each in present]
            results = [_written(command, at, each, present) for each in written if _has_values(each)]
            reads = list(dict.fromkeys([*inputs, *(each.previous for each in results if each.previous)]))
            for value in reads:
                value.uses.append(at)
                value.end = at
            self.loop_reads.append([each for each in inputs if in_body.get(each.buffer) is False])
            present.update((each.buffer, each) for each in results)
            self.inputs.append(inputs)
            self.reads.append(reads)
            self.results.append(results)

    def _is_only_summed(self, value: Value) -> bool:
        """Such as the squares in a gradient's norm. `stage` adds them up without storing them."""
        if value.previous or len(value.uses) != 1 or not self.commands[value.made_at].row.algebra.expression:
            return False
        return total_of(self.commands[value.end], value.buffer.shape) is not None

    def _overwritable(self, at: int) -> list[Value]:
        """The inputs whose memory `merge` can give to the result, if they are not needed afterwards."""
        command, results = self.commands[at], self.results[at]
        out, candidates = command.out, command.row.operands.in_place
        if candidates is None or not results or results[0].buffer is not out.buffer or results[0].previous:
            return []
        alike = [v.buffer for v in command.inputs[candidates] if (v.shape, v.dtype) == (out.shape, out.dtype)]
        return [each for each in self.inputs[at] if each.buffer in alike and each.nbytes == results[0].nbytes]

    def _set_deadlines(self, intact_until: list[int]) -> None:
        """It also keeps some values past their last use, so that what they gave can be dropped."""
        repeatable = {value for value in self.all if self._link(value)}
        small = {value for value in self.all if value.can_outlive_uses and self._is_small(value)}
        wanted_until = {value: value.end for value in self.all}
        for value in reversed(self.all):
            if value not in small and not self._is_gradient(value):
                for operand in value.operands:
                    wanted_until[operand] = max(wanted_until[operand], wanted_until[value])
        chain: dict[Value, int] = {}
        for value in self.all:
            wanted = wanted_until[value]
            if value in repeatable and value not in small:
                ends = (self._available_until(operand, value) for operand in value.operands)
                value.deadline = min([intact_until[value.made_at], *ends])
            longest = max((chain[operand] for operand in value.operands), default=0)
            chain[value] = longest + value.is_filled if wanted > value.end and value.deadline > NEVER else 0
            if value in small:
                _keep_until(value, wanted)
            elif chain[value] > _LONGEST_DEAD_CHAIN:  # It becomes a checkpoint, or else ends the chain.
                chain[value] = 0
                if value.can_outlive_uses:
                    _keep_until(value, min(wanted, value.deadline))
                else:
                    value.deadline = NEVER

    def _link(self, value: Value) -> bool:
        """Joins it to its operands, if its command can run again."""
        command = self.commands[value.made_at]
        if command.row.flow.bracket or command.scope != value.buffer.scope:
            return False
        inputs, previous = self.inputs[value.made_at], value.previous
        value.operands = inputs if previous is None or previous in inputs else [*inputs, previous]
        for operand in value.operands:
            operand.children.append(value)
        return True

    def _is_gradient(self, value: Value) -> bool:
        return self.commands[value.made_at].phase == "backward"

    def _is_small(self, value: Value) -> bool:
        children = (each for each in value.children if not self._is_gradient(each))
        least = value.nbytes * _SMALL_SHARE
        return any(each.nbytes >= least for each in (*value.operands, *children))

    def _available_until(self, operand: Value, value: Value) -> int:
        """A gradient is made again only from what is still alive, or the whole backward pass would repeat."""
        is_partial = not operand.is_filled and not operand.can_outlive_uses and operand is not value.previous
        return operand.end if is_partial or self._is_gradient(value) else max(operand.end, operand.deadline)


def _keep_until(value: Value, time: int) -> None:
    if time > value.end:
        value.end = time
        value.uses.append(time)


def _time_of(command: Command) -> int:
    """An estimate, in arithmetic operations."""
    moved = total_bytes((*command.reads, *command.outs))
    return command.row.cost(command) + _OPERATIONS_A_BYTE * moved + _OPERATIONS_A_LAUNCH


def _has_values(buffer: Buffer) -> bool:
    return buffer.role == "temporary" and buffer.size > 0


def _written(command: Command, at: int, buffer: Buffer, present: dict[Buffer, Value]) -> Value:
    is_local = command.scope == buffer.scope
    is_whole_write = any(out.buffer is buffer and is_whole(out) for out in command.outs)
    is_new = is_local and is_whole_write and all(view.buffer is not buffer for view in command.reads)
    previous = None if is_new else present.get(buffer)
    if previous:
        previous.can_outlive_uses = previous.is_filled and is_local
    is_filled = is_new or bool(previous and previous.is_filled)
    return Value(buffer, buffer.nbytes, at, previous, is_filled, end=at)


def _outer_buffers(commands: Sequence[Command]) -> dict[int, dict[Buffer, bool]]:
    """For each loop, those from outside it that its body uses, and whether it writes them."""
    found: dict[int, dict[Buffer, bool]] = defaultdict(dict)
    for command in commands:
        for number, view in enumerate(command.views) if command.scope else ():
            for loop in command.scope[len(view.buffer.scope) :]:
                found[loop][view.buffer] = found[loop].get(view.buffer) or number >= len(command.inputs)
    return found


def _inputs_intact_until(commands: Sequence[Command]) -> list[int]:
    """For each command, the first write from there on to state, an output or an input that it reads."""
    next_write: dict[Buffer, int] = {}
    found = []
    for at, command in reversed(list(enumerate(commands))):
        next_write.update((out.buffer, at) for out in command.outs if out.buffer.role != "temporary")
        found.append(
            min((next_write.get(v.buffer, len(commands)) for v in command.inputs), default=len(commands))
        )
    return found[::-1]
