"""A chain of elementwise ops as one expression, which passes over memory once. Only `fuse` makes it."""

from collections.abc import Callable, Container

from pykernels._internal import native
from scheduler.ir import Buffer, Command, Expression, Op, View
from scheduler.ir.op import Algebra, Operands, register
from scheduler.ir.regions import is_same, known_number
from scheduler.ops.checks import made_by_compile
from scheduler.ops.elementwise import working_type

_MOST_INPUTS, _MOST_INSTRUCTIONS, _DEEPEST = native.MAP_LIMITS
_OPCODES = native.OPCODES
_LINK: tuple[str, complex] = "link", 0


def expression_of(command: Command) -> Expression:
    assert command.row.algebra.expression is not None
    return command.row.algebra.expression(command)


def is_discontinuous(command: Command) -> bool:
    """Whether the last bit of an input can change its result by much."""
    return any(_OPCODES[opcode].is_step for opcode, _ in expression_of(command))


def ends_in_a_test(command: Command) -> bool:
    return _OPCODES[expression_of(command)[-1][0]].is_test


def chained(first: Command, second: Command, is_link: Callable[[View], bool]) -> Command | str:
    """`second`, with `first`'s expression for each input that is a link, or else the reason why not."""
    inputs: list[View] = []
    program: list[tuple[str, complex]] = []

    def load(view: View) -> tuple[str, complex]:
        if (number := known_number(view)) is not None:
            return "constant", number
        for index, other in enumerate(inputs):
            if is_same(view, other):
                return "load", index
        inputs.append(view)
        return "load", len(inputs) - 1

    inner = [load(first.inputs[int(n.real)]) if op == "load" else (op, n) for op, n in expression_of(first)]
    outer: list[tuple[str, complex]] = []
    for opcode, argument in expression_of(second):
        if opcode == "load":
            view = second.inputs[int(argument.real)]
            outer.append(_LINK if is_link(view) else load(view))
        elif opcode == "mul" and outer[-2:] == [_LINK, _LINK]:
            outer[-1] = "square", 0
        else:
            outer.append((opcode, argument))
    if outer.count(_LINK) > 1 and not all(_OPCODES[opcode].is_cheap for opcode, _ in inner):
        return f"{first.out} would be computed more than once"
    for instruction in outer:
        program += inner if instruction is _LINK else [instruction]
    if len(inputs) > _MOST_INPUTS or len(program) > _MOST_INSTRUCTIONS or _depth(program) > _DEEPEST:
        return "the chain is as long as one launch takes"
    attributes = {"expression": tuple(program), "working_type": working_type(second)}
    return second.replacement("fused", tuple(inputs), second.out, attributes)


def with_zero_terms(command: Command, zeros: Container[Buffer], others: Container[Buffer]) -> Command:
    """It is linear in those two kinds of input. A term with only `zeros` is 0, whatever it divides by."""
    terms: list[tuple[list[tuple[str, complex]], set[bool]]] = []  # With whether each input in it is zero.
    for opcode, argument in expression_of(command):
        operands = [terms.pop() for _ in range(_OPCODES[opcode].arity)][::-1]
        kinds = {kind for _, each in operands for kind in each}
        if opcode == "load":
            buffer = command.inputs[int(argument.real)].buffer
            kinds = {buffer in zeros} if buffer in zeros or buffer in others else kinds
        program = [*(step for steps, _ in operands for step in steps), (opcode, argument)]
        terms.append(([("constant", 0)] if kinds == {True} else program, kinds))
    loaded = sorted({int(argument.real) for opcode, argument in terms[0][0] if opcode == "load"})
    steps = tuple((op, loaded.index(int(n.real)) if op == "load" else n) for op, n in terms[0][0])
    attributes = {"expression": steps, "working_type": working_type(command)}
    return command.replacement("fused", tuple(command.inputs[at] for at in loaded), command.out, attributes)


def _depth(program: Expression) -> int:
    depth = deepest = 0
    for opcode, _ in program:
        depth += 1 - _OPCODES[opcode].arity
        if depth > deepest:
            deepest = depth
    return deepest


def _formula(command: Command) -> str:
    stack: list[str] = []
    for opcode, argument in expression_of(command):
        if opcode in ("load", "constant"):
            stack.append(str(command.inputs[int(argument.real)]) if opcode == "load" else _shown(argument))
        else:
            operands = [stack.pop() for _ in range(_OPCODES[opcode].arity)][::-1]
            stack.append(f"{opcode}({', '.join(operands + [_shown(argument)] * (opcode == 'scale'))})")
    return stack[0]


def _shown(number: complex) -> str:
    return str(number) if isinstance(number, int) else f"{number:g}"


register(
    Op(
        "fused",
        None,
        made_by_compile,
        None,
        lambda c: native.map(working_type(c), expression_of(c)),
        None,
        lambda c: c.out.size * sum(_OPCODES[opcode].arity > 0 for opcode, _ in expression_of(c)),
        operands=Operands(elementwise=True, in_place=slice(None)),
        algebra=Algebra(expression=lambda c: c.attributes["expression"]),
        formula=_formula,
    )
)
