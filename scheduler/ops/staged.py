"""Elementwise commands as one dataflow, for which a device generates code. Only `stage` makes these.

Each value is converted and rounded just where the commands would have stored it, so no bit changes.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod

from pykernels._internal import DType, dataflow, native
from scheduler.ir import Command, Op, View
from scheduler.ir.geometry import Shape
from scheduler.ir.op import Total, register
from scheduler.ir.regions import is_same, known_number
from scheduler.ops.checks import made_by_compile
from scheduler.ops.elementwise import working_type
from scheduler.ops.fused import expression_of

_ALIGNMENT = 16  # Every buffer starts on a multiple of this, where that matters.


def can_stage(command: Command) -> bool:
    has_expression = command.row.algebra.expression is not None
    return has_expression and dataflow.can_convert(working_type(command), command.out.dtype)


def can_stage_round(command: Command) -> bool:
    """Whether it is a copy to or from `table[loop.index]`, which code can make through a moving pointer."""
    return bool(command.counts) and dataflow.can_convert(command.out.dtype, command.out.dtype)


def shape_of(command: Command) -> Shape:
    """That over which its code would run."""
    return command.inputs[0].shape[len(command.counts) :] if command.counts else command.out.shape


def total_of(command: Command, shape: Shape) -> Total | None:
    """If the command is a sum of floats that can be taken at each index of `shape`."""
    total = command.row.algebra.total and command.row.algebra.total(command)
    if not total or not all(dataflow.value_type(view.dtype).kind == "f" for view in total.views):
        return None
    views = tuple(view.reshape(shape) for view in total.views if view.size == prod(shape))
    return total._replace(views=views) if views and all(view.placement for view in views) else None


class Builder:
    def __init__(self, inputs: Sequence[View], steps: Sequence[dataflow.Step] = ()) -> None:
        self.inputs, self.flow = list(inputs), dataflow.Dataflow(steps)
        self.stored: list[tuple[View, dataflow.Value]] = []

    def read(self, view: View, dtype: DType) -> dataflow.Value:
        if (number := known_number(view)) is not None:
            return self.flow.constant(number, dtype)
        for out, value in self.stored:
            if is_same(out, view):
                return self.flow.convert(self.flow.rounded(value, view.dtype), dtype)
        return self.flow.convert(self.flow.load(self._number_of(view), view.dtype), dtype)

    def _number_of(self, view: View) -> int:
        if not any(is_same(view, each) for each in self.inputs):
            self.inputs.append(view)
        return _place_of(view, self.inputs)

    def add(self, command: Command) -> None:
        if command.counts:  # A load or a store of the table stands for one of this round's part.
            for view in (command.inputs[0], *command.counts):
                self._number_of(view)
            source = command.inputs[-len(command.counts) - 1]
            self._store(command.out, self.read(source, dataflow.value_type(source.dtype)))
            return
        flow, dtype, stack = self.flow, dataflow.value_type(working_type(command)), []
        for opcode, argument in expression_of(command):
            if opcode == "load":
                stack.append(self.read(command.inputs[int(argument.real)], dtype))
            elif opcode == "constant":
                stack.append(flow.constant(argument, dtype))
            elif opcode == "scale":
                stack.append(flow.apply("mul", flow.constant(argument, dtype), stack.pop()))
            else:
                arity = native.OPCODES[opcode].arity
                stack[-arity:] = [flow.apply(opcode, *stack[-arity:])]
        self._store(command.out, flow.convert(stack[0], command.out.dtype))

    def splice(self, command: Command) -> list[dataflow.Value]:
        """Adds one that is staged, and gives what each of its values has become."""
        assert command.staging is not None
        values: list[dataflow.Value] = []
        for step in command.staging.steps:
            if step.opcode == "load":
                values.append(self.read(command.inputs[step.detail], step.dtype))
            else:
                arguments = tuple(values[each] for each in step.arguments)
                values.append(self.flow.add(step._replace(arguments=arguments)))
        for out, value in zip(command.outs, command.staging.stored, strict=False):
            self._store(out, values[value])
        return values

    def product(self, total: Total) -> dataflow.Value:
        terms = [self.read(view, dataflow.value_type(view.dtype)) for view in total.views]
        return self.flow.apply("mul", *terms) if terms[1:] else terms[0]

    def _store(self, out: View, value: dataflow.Value) -> None:
        self.stored = [*(pair for pair in self.stored if not is_same(pair[0], out)), (out, value)]

    def staging(self, shape: Shape) -> dataflow.Staging:
        return dataflow.Staging(shape, tuple(self.flow.steps), tuple(value for _, value in self.stored))


def staged(command: Command) -> Command:
    builder = Builder(command.inputs)
    builder.add(command)
    return replace(command, staging=builder.staging(shape_of(command)))


def staged_sum(command: Command) -> Command:
    shape, builder = command.inputs[0].shape, Builder(())
    total = total_of(command, shape)
    assert total is not None
    summed = builder.product(total)
    staging = builder.staging(shape)._replace(summed=summed, factor=total.factor)
    alone = command.replacement("staged", tuple(builder.inputs), command.out, {"members": (command,)})
    return replace(alone, staging=staging)


def members_of(command: Command) -> Sequence[Command]:
    """The commands whose work it does."""
    members: Sequence[Command] = command.attributes.get("members", [command])
    return members


def joined(first: Command, second: Command, is_seen: Callable[[View], bool]) -> Command:
    """`first` is staged, and `second` can be or is a total. Results of the first that are not seen go."""
    assert first.staging is not None
    builder, (shape, _, stored, summed, factor) = Builder(first.inputs, first.staging.steps), first.staging
    builder.stored, sums = list(zip(first.outs, stored, strict=False)), first.outs[len(stored) :]
    if total := total_of(second, shape):
        summed, sums, factor = builder.product(total), second.outs, total.factor
    else:
        builder.add(second)
    builder.stored = [pair for pair in builder.stored if pair[0] is second.out or is_seen(pair[0])]
    staging = builder.staging(shape)._replace(summed=summed, factor=factor)
    outs = [*(out for out, _ in builder.stored), *sums]
    members = {"members": (*members_of(first), second)}
    command = first.replacement("staged", tuple(builder.inputs), outs[0], members)
    return replace(command.credited_to(first, second), other_outs=tuple(outs[1:]), staging=staging)


def loop_nest(command: Command) -> tuple[dataflow.LoopNest, tuple[DType, float] | None]:
    """With the type and the factor of its sum."""
    assert command.staging is not None
    shape, steps, stored, summed, factor = command.staging
    operands, firsts = [], dict[object, tuple[int, int]]()
    by_round = [each for each in members_of(command) if each.counts]
    for number, view in enumerate(command.views[: len(command.inputs) + len(stored)]):
        assert view.placement is not None
        _, own_strides, offset = view.placement
        counts = next((each.counts for each in by_round if is_same(each.inputs[0], view)), ())
        moves = tuple(zip((_place_of(each, command.inputs) for each in counts), own_strides, strict=False))
        strides = (0,) * (len(shape) + len(counts) - view.ndim) + own_strides[len(counts) :]
        pointer, start = firsts.setdefault(
            (view.buffer, moves, strides if view.size > 1 else offset), (number, offset)
        )
        misalignment = offset * view.dtype.itemsize % _ALIGNMENT if view.size > 1 else 0
        operands.append(dataflow.Operand(view.dtype, pointer, offset - start, strides, misalignment, moves))
    stores = tuple(enumerate(stored, len(command.inputs)))
    nest = dataflow.LoopNest(shape, tuple(operands), steps, stores, summed).coalesced()
    return nest, None if summed is None else (command.outs[-1].dtype, factor)


def _place_of(view: View, views: Sequence[View]) -> int:
    return next(number for number, each in enumerate(views) if is_same(view, each))


def _formula(command: Command) -> str:
    return "{" + "; ".join(map(repr, command.attributes["members"])) + "}"


def _cost(command: Command) -> int:
    return sum(member.row.cost(member) for member in command.attributes["members"])


register(Op("staged", None, made_by_compile, None, None, None, _cost, formula=_formula))
