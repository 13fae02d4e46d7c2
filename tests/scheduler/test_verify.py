import ast
import gc
import itertools
import tracemalloc
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import scheduler
from scheduler.ir import View
from scheduler.ir.geometry import Placement
from scheduler.planner.pipeline import PIPELINE, Stage
from scheduler.verify import Arena, boxes, coverage, verify
from scheduler.verify.footprints import Footprint
from tests.support.arrays import generators, pick
from tests.support.interpreter import element_numbers
from tests.support.programs import RandomProgram
from tests.support.simulation import broken_rule, positions

UNWRITTEN, OVERWRITTEN = "that nothing has written", "over the bytes of"


def apart(listing, workspaces=None, **offsets):
    """An arena in which nothing shares bytes, but for the named offsets and {command: (offset, size)}."""
    workspaces, placed, end = workspaces or {}, {}, 2**12
    for buffer in listing.buffers():
        if buffer.role == "temporary":
            placed[buffer] = offsets.get(buffer.name, end)
            end += -(-buffer.nbytes // 256) * 256
    sizes = [workspaces.get(at, (0, 0))[1] for at in range(len(listing.commands))]
    return Arena(end, placed, {at: offset for at, (offset, _) in workspaces.items()}, sizes)


def verify_apart(p, workspaces=None, **offsets):
    listing = p._editor.listing()
    verify(listing, apart(listing, workspaces, **offsets))


def with_commands(listing, *commands):
    return replace(listing, commands=tuple(commands))


def chain():
    p = scheduler.Program()
    x = p.input("x", (8, 8), "float64")
    a = p.tanh(x, name="a")
    b = p.exp(x, name="b")
    p.output("y", p.add(a, b))
    return p


@pytest.fixture(params=["positions", "boxes", "halves"])
def method(request, monkeypatch):
    """Sends small cases down the roads that large ones take."""
    if request.param != "positions":
        monkeypatch.setattr(coverage, "CELLS_PER_BOX", 0)
    if request.param == "halves":
        monkeypatch.setattr(coverage, "MASK_LIMIT", 16)


def test_it_imports_nothing_that_reasons_for_the_passes():
    plain_data = {f"scheduler.ir.{name}" for name in ("buffers", "commands", "geometry", "views")}
    for path in (Path(scheduler.__file__).parent / "verify").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(("scheduler", "pykernels")):
                assert node.module in plain_data or node.module.startswith("scheduler.verify."), path


def test_a_failure_leaves_the_garbage_collector_running():
    with pytest.raises(RuntimeError):
        verify_apart(chain(), a=0, b=0)
    assert gc.isenabled()


# Bounds and roles.


@pytest.mark.parametrize("placement", [((8, 8), (8, 1), 1), ((8, 8), (9, 1), 0), ((8, 8), (-8, 1), 55), None])
def test_a_view_outside_its_buffer(placement):
    listing = chain()._editor.listing()
    view = View(listing.commands[0].out.buffer)
    view.placement = placement and Placement(*placement)
    broken = with_commands(listing, replace(listing.commands[0], out=view), *listing.commands[1:])
    with pytest.raises(RuntimeError, match="outside its buffer a" if placement else "no strides"):
        verify(broken, apart(listing))


@pytest.mark.parametrize(
    ("offset", "rule"),
    [(-256, "outside an arena"), (4096 + 768, "outside an arena"), (8, "not aligned"), (None, "no place")],
)
def test_a_buffer_or_workspace_that_is_misplaced(offset, rule):
    with pytest.raises(RuntimeError, match=f"uses b, .*{rule}"):
        verify_apart(chain(), b=offset)
    with pytest.raises(RuntimeError, match=f"command 1 .* uses its workspace, .*{rule}"):
        verify_apart(chain(), {1: (offset, 257)})


def test_only_temporaries_are_in_the_arena():
    listing = chain()._editor.listing()
    arena = apart(listing)
    with pytest.raises(RuntimeError, match="the output y, which is in the arena"):
        verify(listing, replace(arena, buffer_offsets={**arena.buffer_offsets, listing.named[-1]: 0}))


def test_only_state_and_donated_inputs_may_be_written():
    p = scheduler.Program()
    p.fill(p.buffer(3, "float64"), 0)
    listing = p._editor.listing()

    def write(view):
        verify(with_commands(listing, replace(listing.commands[0], out=view)), apart(listing))

    write(p.state("w", np.ones(3)))
    write(p.input("donated", 3, "float64", donate=True))
    with pytest.raises(RuntimeError, match="writes the input x, which is read-only"):
        write(p.input("x", 3, "float64"))
    with pytest.raises(RuntimeError, match="writes the constant c, which is read-only"):
        write(p.constant(np.ones(3), name="c"))


# Unwritten memory.


def test_dropped_and_swapped_commands():
    listing = chain()._editor.listing()
    a, b, y = listing.commands
    verify(with_commands(listing, b, a, y), apart(listing))
    for commands, name in [((a, y), "temporary b"), ((b, y, a), "temporary a"), ((a, b), "output y")]:
        with pytest.raises(RuntimeError, match=f"{name} {UNWRITTEN}"):
            verify(with_commands(listing, *commands), apart(listing))


def test_beta_reads_out():
    p = scheduler.Program()
    x = p.input("x", (2, 2), "float32")
    p.matmul(x, x, out=p.buffer((2, 2), "float32"), beta=1)
    with pytest.raises(RuntimeError, match=UNWRITTEN):
        verify_apart(p)


def test_empty_views_need_nothing_and_write_nothing():
    p = scheduler.Program()
    t, scalar = p.buffer((4, 4), "float32"), p.buffer((), "float32")
    p.output("empty", p.relu(t[2:2]))
    p.fill(scalar, 1)
    p.copy(scalar, out=t[3, 3])
    p.output("y", p.relu(t[-1, -1]))
    verify_apart(p)
    p.fill(t[:, :0], 1)
    p.relu(t[0, 0])
    with pytest.raises(RuntimeError, match=UNWRITTEN):
        verify_apart(p)


@pytest.mark.parametrize("optimize", [True, False])
def test_a_copy_may_move_unwritten_elements_that_nothing_else_reads(optimize):
    p = scheduler.Program()
    with p.loop(2):
        t = p.buffer((4, 6), "float32", name="t")
        p.fill(t.T.reshape(-1)[:9], 1)
        p.state("w", np.ones(8, "float32"))[...] = p.relu(t.T.reshape(-1)[1:9])
    scheduler.compile(p, optimize=optimize)


def test_a_copy_does_not_make_unwritten_elements_written():
    def verify_with(use):
        p = scheduler.Program()
        t = p.buffer((2, 3), "float64")
        p.fill(t[0], 1)
        use(p, p.copy(t.T[::-1], name="moved"))
        verify_apart(p)

    def read_in_the_third_round(p, moved):
        first, second = p.relu(moved[:, 0]), p.relu(moved[:, 0])
        with p.loop(3):
            p.relu(second)
            second[...] = first
            first[...] = moved[:, 1]

    verify_with(lambda p, moved: p.relu(moved[:, 0]))
    for use in [
        lambda p, moved: p.relu(moved[0]),
        lambda p, moved: p.copy(moved, alpha=2),
        lambda p, moved: p.output("y", moved),
        lambda p, moved: p.copy(moved, out=p.state("w", np.ones((3, 2)))),
        read_in_the_third_round,
    ]:
        with pytest.raises(RuntimeError, match=UNWRITTEN):
            verify_with(use)


def random_part(rng, view, needs_strides=True):
    for _ in range(rng.integers(1, 4)):
        if rng.random() < 0.4:
            divisor = pick(rng, *(size for size in range(1, view.size + 1) if view.size % size == 0))
            reshaped = view.reshape(divisor, -1) if rng.random() < 0.7 else view.reshape(-1)
            view = reshaped if reshaped.placement or not needs_strides else view
        view = view.transpose(tuple(rng.permutation(view.ndim)))
        spans = [
            sorted(rng.integers(size, size=2)) if rng.random() < 0.4 else (0, size) for size in view.shape
        ]
        view = view[tuple(slice(low, high + 1, pick(rng, 1, 1, 1, 1, 2, 3)) for low, high in spans)]
        view = view[::-1] if rng.random() < 0.3 else view
    return view


def test_written_is_exact_for_random_parts(method):
    verdicts = Counter()
    for rng in generators(150):
        p = scheduler.Program()
        shape = pick(rng, (60,), (7, 9), (12, 20), (2, 3, 4, 5), (4, 6, 5))
        t = View(replace(p.buffer(shape, "float32").buffer, order=tuple(rng.permutation(len(shape)))))
        written, is_valid = np.zeros(t.size, bool), True
        for _ in range(rng.integers(2, 25)):
            part = random_part(rng, t)
            holds_values = written[positions(part)].all()
            if holds_values or rng.random() < 0.08:
                p.relu(part)
                is_valid &= holds_values
            elif part.size < t.size:
                p.fill(part, 1)
                written[positions(part)] = True
            if not is_valid:
                with pytest.raises(
                    RuntimeError, match=f"command {len(p._editor.commands) - 1} .*{UNWRITTEN}"
                ):
                    verify_apart(p)
                break
        else:
            verify_apart(p)
        verdicts[bool(is_valid)] += 1
    assert min(verdicts[True], verdicts[False]) > 30


def test_valid_programs_over_any_reshape_of_a_partly_written_buffer_compile():
    for rng in generators(60):
        p = scheduler.Program()
        with p.loop(2) if rng.random() < 0.3 else nullcontext():
            t = p.buffer(pick(rng, (6, 10), (2, 3, 4, 5)), "float32")
            written = np.zeros(t.size, bool)
            for _ in range(8):
                part = random_part(rng, t, needs_strides=False)
                if written[element_numbers(part)].all():
                    p.copy(p.relu(part), out=part)
                else:
                    p.copy(p.constant(np.ones(part.shape, "float32")), out=part)
                    written[element_numbers(part)] = True
        for optimize in (True, False):
            scheduler.compile(p, optimize=optimize)


def test_boxes_are_exactly_their_footprint_in_any_frame():
    for rng in generators(400):
        rank = rng.integers(4)
        shape, strides = rng.integers(1, 9, rank).tolist(), rng.integers(-30, 31, rank).tolist()
        footprint = Footprint.of(shape, strides, 700)
        frame = tuple(sorted(set(rng.integers(2, 50, rng.integers(4)).tolist()), reverse=True))
        expected = set()
        for index in np.ndindex(*shape):
            rest, coordinates = 700 + int(np.dot(index, strides)), []
            for width in frame:
                row, rest = divmod(rest, width)
                coordinates.append(row)
            expected.add((*coordinates, rest))
        found = boxes.boxes_of(footprint.start, footprint.axes, frame)
        assert {cell for box in found for cell in itertools.product(*(range(*s) for s in box))} == expected


N = 10**6 + 1
HUGE = {
    "rows": ((N, N), lambda t: [t[:5], t[5:-1], t[-1]]),
    "columns": ((N, N), lambda t: [t[:, 7:], t[:, 0], t[::-1, 1:7]]),
    "channels": ((999, 1001, 997, 1003), lambda t: [t[:, 300:], t[:, :1], t[:, 1:300]]),
    "steps": ((N, N), lambda t: [t[::2, ::2], t[1::2], t[::2, 1::4], t[::2, 3::4]]),
    "flat and columns": ((N, N), lambda t: [t.reshape(-1)[N + 5 : -9], t[:2, :7], t[0], t.T[-9:]]),
    "reshaped": ((N * N,), lambda t: [t.reshape(N, N)[:, :9], t.reshape(N, N).T[9:]]),
    "split axis": ((9, N * N), lambda t: [t.reshape(9, N, N)[..., : N // 2], t.reshape(-1, N)[:, N // 2 :]]),
    "two widths": ((N * 10**6,), lambda t: [t.reshape(-1, 10)[:, 1:], t.reshape(-1, 4)[:, 0], t[10::20]]),
}


@pytest.mark.parametrize(("shape", "parts_of"), HUGE.values(), ids=HUGE)
def test_terabytes_in_a_few_parts_need_no_mask_of_their_size(shape, parts_of):
    def verify_without(missing):
        p = scheduler.Program()
        t = p.buffer(shape, "float32")
        for number, part in enumerate(parts_of(t)):
            if number != missing:
                p.fill(part, 1)
        p.output("y", p.max(t))
        verify_apart(p)

    tracemalloc.start()
    try:
        verify_without(None)
        for missing in (0, 1):
            with pytest.raises(RuntimeError, match=UNWRITTEN):
                verify_without(missing)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_plan_of_terabytes_compiles():
    p = scheduler.Program()
    t = p.buffer((N, N), "float32")
    p.fill(t, 1)
    p.fill(t[:, 9:], 2)
    p.output("y", p.relu(t[5:8, 5:12]))
    assert scheduler.compile(p).memory.arena > 2**40


# Shared bytes.


def test_the_error_names_the_commands_the_buffers_and_the_rule():
    with pytest.raises(
        RuntimeError,
        match=r"command 1 \(exp 'b' at test_verify\.py:\d+\) writes b over the bytes of a, which command 2 "
        r"\(add at test_verify\.py:\d+\) is still to read\. This is a fault in pykernels.*report",
    ):
        verify_apart(chain(), a=0, b=256)
    verify_apart(chain(), a=0, b=512)


def test_a_result_may_overlap_an_operand_only_in_its_own_buffer():
    p = scheduler.Program()
    a = p.tanh(p.input("x", 8, "float64"), name="a")
    p.exp(a[1:], out=a[:-1])
    p.output("y", p.sum(p.exp(a, name="b")))
    verify_apart(p)
    with pytest.raises(RuntimeError, match="writes b over the bytes of a, which the same command uses"):
        verify_apart(p, a=0, b=0)


@pytest.mark.parametrize(("at", "need"), [(0, "the same command"), (1, "command 2"), (2, "the same command")])
def test_a_workspace_on_a_result_a_waiting_value_or_an_operand(at, need):
    with pytest.raises(RuntimeError, match=f"command {at} .* its workspace {OVERWRITTEN} a, which {need}"):
        verify_apart(chain(), {at: (0, 257)}, a=256)
    verify_apart(chain(), {at: (0, 256)}, a=256)


@pytest.mark.parametrize("rows", [8, N])
def test_bytes_that_hold_nothing_needed_may_be_shared(rows):
    p = scheduler.Program()
    a, b = (p.buffer((rows, rows), "float32", name=name) for name in "ab")
    p.fill(a, 1)
    p.fill(b[:, 1::2], 2)
    p.output("y", p.max(a[:, ::2]) + p.max(b[:, 1::2]))
    verify_apart(p, a=2**12, b=2**12)
    p.max(a[-1, -2:])
    with pytest.raises(RuntimeError, match=f"writes b {OVERWRITTEN} a"):
        verify_apart(p, a=2**12, b=2**12)


# Loops.


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("is_rewritten", [False, True])
def test_a_value_is_live_until_the_next_round_reads_it(is_nested, is_rewritten):
    p = scheduler.Program()
    w = p.state("w", np.ones(4))
    carried = p.tanh(w, name="carried")
    with p.loop(3):
        if is_rewritten:
            p.exp(w, out=carried)
        if is_nested:
            with p.loop(2):
                w += carried
        else:
            w += carried
        w += p.exp(w, name="late")
    if is_rewritten:
        verify_apart(p, carried=0, late=0)
    else:
        with pytest.raises(RuntimeError, match=f"writes late {OVERWRITTEN} carried, .* in a later round"):
            verify_apart(p, carried=0, late=0)


def test_the_count_of_rounds_is_live_through_its_loop():
    p = scheduler.Program()
    w = p.state("w", np.ones(4))
    with p.loop(3) as loop:
        w += p.exp(w, name="t")
    with pytest.raises(RuntimeError, match=f"writes t {OVERWRITTEN} .*end_loop"):
        verify_apart(p, t=0, **{loop.count.buffer.name: 0})


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_write_after_an_exit_counts_only_inside_its_loop(is_copied):
    p = scheduler.Program()
    w, late = p.state("w", np.ones(4)), p.buffer((4,), "float64", name="late")
    with p.loop(3) as loop:
        loop.exit_if(w[0] > 0)
        w += p.exp(w, out=late)
    verify_apart(p)
    w += p.copy(late) if is_copied else late
    with pytest.raises(RuntimeError, match=UNWRITTEN):
        verify_apart(p)


@pytest.mark.parametrize("has_exit", [False, True])
def test_a_value_is_live_at_an_exit_though_the_round_would_write_it_again(has_exit):
    p = scheduler.Program()
    w = p.state("w", np.ones(4))
    carried = p.tanh(w, name="carried")
    with p.loop(3) as loop:
        w += p.exp(w, name="early")
        if has_exit:
            loop.exit_if(w[0] > 0)
        p.exp(w, out=carried)
    w += carried
    with (
        pytest.raises(RuntimeError, match=f"writes early {OVERWRITTEN} carried")
        if has_exit
        else nullcontext()
    ):
        verify_apart(p, carried=0, early=0)


def test_commands_that_are_moved_in_or_around_a_loop():
    p = scheduler.Program()
    w = p.state("w", np.ones(4))
    with p.loop(3):
        w += p.exp(w, name="t")
    listing = p._editor.listing()
    begin, exp, add, end = listing.commands
    for commands, rule in [
        ((begin, add, exp, end), f"temporary t {UNWRITTEN}"),
        ((replace(exp, scope=()), begin, add, end), "uses t outside the loop that it was made in"),
        ((exp, begin, add, end), "does not lie inside the loops"),
        ((begin, exp, end, add), "does not lie inside the loops"),
        ((begin, exp, add), "never ends"),
    ]:
        with pytest.raises(RuntimeError, match=rule):
            verify(with_commands(listing, *commands), apart(listing))


# Through `compile`.


def test_a_wrong_packer_is_caught_before_memory_is_allocated(monkeypatch):
    monkeypatch.setattr("scheduler.planner.assembly.pack", lambda blocks, **_: [0] * len(blocks))
    monkeypatch.setattr("scheduler.plan.Executor", None)
    with pytest.raises(RuntimeError, match=OVERWRITTEN):
        scheduler.compile(chain(), disable=["fuse", "merge"])


def test_wrong_lifetimes_are_caught(monkeypatch):
    lifetimes = scheduler.planner.assembly.lifetimes
    monkeypatch.setattr(
        "scheduler.planner.assembly.lifetimes",
        lambda listing: {buffer: (start, start + 1) for buffer, (start, _) in lifetimes(listing).items()},
    )
    with pytest.raises(RuntimeError, match=OVERWRITTEN):
        scheduler.compile(chain(), disable=["fuse", "merge"])


@pytest.mark.parametrize("optimize", [True, False])
def test_a_wrong_pass_is_caught(monkeypatch, optimize):
    def forgetful(timeline, context):
        timeline.remove(next(timeline.positions()))
        return []

    monkeypatch.setattr("scheduler.planner.planning.PIPELINE", (*PIPELINE, Stage(forgetful, "forgetful")))
    with pytest.raises(RuntimeError, match=UNWRITTEN):
        scheduler.compile(chain(), optimize=optimize, disable=["fuse", "merge"])


# Against a simulation of every byte.


def mutated(rng, listing, arena):
    commands, sizes = list(listing.commands), list(arena.workspace_sizes)
    offsets, workspaces = dict(arena.buffer_offsets), dict(arena.workspace_offsets)
    at = pick(rng, *(at for at, command in enumerate(commands) if not command.row.flow.bracket))
    place = 256 * int(rng.integers(arena.nbytes // 256 + 1))
    kind = pick(rng, "move", "move", "move", "workspace", "drop", "swap", "shift")
    if kind == "move" and offsets:
        offsets[pick(rng, *offsets)] = place
    elif kind == "workspace":
        workspaces[at], sizes[at] = place, pick(rng, 1, 8, 40, 300)
    elif kind == "drop":
        del commands[at], sizes[at]
        workspaces = {other - (other > at): offset for other, offset in workspaces.items() if other != at}
    elif kind == "swap":
        peers = (number for number, c in enumerate(commands) if c.scope == commands[at].scope)
        other = pick(rng, *(number for number in peers if not commands[number].row.flow.bracket))
        commands[at], commands[other] = commands[other], commands[at]
    elif kind == "shift":
        view, (shape, strides, offset) = View(commands[at].out.buffer), commands[at].out.placement
        view.placement = Placement(shape, strides, offset + pick(rng, -1, 1))
        commands[at] = replace(commands[at], out=view)
    return with_commands(listing, *commands), Arena(arena.nbytes + 256, offsets, workspaces, sizes)


def test_mutated_plans_fail_exactly_when_a_simulation_does(method, monkeypatch):
    phrases = {"bounds": "outside", "unwritten": UNWRITTEN, "overwritten": OVERWRITTEN}
    compiled, verdicts = [], Counter()
    monkeypatch.setattr("scheduler.planner.planning.verify", lambda *plan: compiled.append(plan))
    for rng in generators(60):
        scheduler.compile(RandomProgram(rng).p, disable=pick(rng, (), "merge"))
        plan = compiled.pop()
        assert broken_rule(*plan) in (None, "holes")
        verify(*plan)
        for _ in range(10):
            mutant = mutated(rng, *plan)
            rule = broken_rule(*mutant)
            verdicts[rule] += 1
            if rule is None:
                verify(*mutant)
            elif rule == "holes":  # Their bytes are guarded as though they held values.
                verify(mutant[0], apart(mutant[0]))
            else:
                with pytest.raises(RuntimeError, match=phrases[rule]):
                    verify(*mutant)
    assert min(verdicts[rule] for rule in (None, *phrases)) > 20
