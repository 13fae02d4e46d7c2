"""Plan files with changed fields are refused, or give a plan that runs.

On the emulator, and under a sanitizer, this also shows that no kernel leaves its buffers.
"""

import copy
import pickle
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from zlib import crc32

import numpy as np
import pytest

import scheduler
from scheduler.ir import OPS
from scheduler.storage.loading import from_bytes
from tests.scheduler.test_loading import PLAN, assert_refused, buffer, command
from tests.support.arrays import SCALE, generators, pick, seeded
from tests.support.plan_files import joined, split
from tests.support.programs import RandomProgram

KEPT = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("format_1*.plan"))]
STRANGE = [None, True, -1, 0, 1, 2, 0.5, 2**31 - 1, 2**62, 10**400, "", "nan", "\udc80", [], [0], [[1]], {}]
TYPES = ["bool", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64", "complex64"]
BUFFERS = ("input", "output", "state", "constant", "temporary")
NEED_THEIR_LOOP = ("read_round", "write_round", "count_down", "tape")
IN_FILES = sorted(name for name, row in OPS.items() if row.signature)


def places(value):
    """Each object or list under `value`, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutate(rng, records):
    """Mostly with values that look right, so as to get past the first checks."""
    everywhere = list(places(records))
    parent, key = everywhere[rng.integers(len(everywhere))]
    alike = [other[name] for other, name in everywhere if name == key and other is not parent]
    choice = rng.random()
    if choice < 0.08:
        del parent[key]
    elif choice < 0.16 and isinstance(parent, list):
        parent.insert(rng.integers(len(parent)), copy.deepcopy(parent[key]))
    elif choice < 0.6 and type(parent[key]) is int:
        parent[key] += pick(rng, -3, -2, -1, 1, 2, 3)
    else:
        parent[key] = copy.deepcopy(pick(rng, *(alike if alike and choice < 0.8 else STRANGE)))


def mutate_operands(rng, records):
    """Changes a size or a type in one buffer, or in all that have it, so that they may still agree."""
    buffers = [each for each in records if each["kind"] in BUFFERS]
    chosen = pick(rng, *buffers)
    changed = pick(rng, [chosen], buffers, buffers)
    if chosen["shape"] and rng.random() < 0.7:
        old, new = pick(rng, *chosen["shape"]), pick(rng, 0, 1, 2, 3, 17, 70)
        for each in changed:
            each["shape"] = [new if size == old else size for size in each["shape"]]
    else:
        old, new = chosen["dtype"], pick(rng, *TYPES)
        for each in changed:
            each["dtype"] = new if each["dtype"] == old else each["dtype"]


def loaded(records, arrays, device):
    """None if the file is refused."""
    try:
        return from_bytes(joined(records, arrays), device)
    except (ValueError, MemoryError) as error:
        assert str(error).startswith("load: ")  # noqa: PT017


def is_quick(plan):
    is_small = max((each.nbytes for each in plan.buffers), default=0) < 2**20
    return is_small and all(each.attributes.get("rounds", 0) < 200 for each in plan.commands)


def runs(plan, value=1):
    with suppress(ValueError):  # An index may now be out of range.
        inputs = plan._executor.inputs
        scheduler.run(plan, {name: np.full(b.shape, value).astype(b.dtype) for name, b in inputs.items()})
        return True
    return False


def test_changed_fields_are_refused_or_give_a_plan_that_runs(device):
    ran = 0
    for rng in generators(device.share(40)):
        original = pick(rng, *KEPT, *[None] * len(KEPT))
        original = original or scheduler.compile(RandomProgram(rng).p).__reduce__()[1][0]
        for _ in range(20):
            records, arrays = split(original)
            mutate(rng, records)
            if (plan := loaded(records, arrays, device.device)) and is_quick(plan):
                ran += runs(pickle.loads(pickle.dumps(plan)))
    assert ran > device.share(30)


def operand_types(records):
    """The shape and type of each operand."""
    found = []
    for record in records:
        if record["kind"] in BUFFERS:
            found.append((record["shape"], record["dtype"]))
        elif record["kind"] == "view":
            shape, dtype = found[record["of"]]
            for step in record["steps"]:
                if "transpose" in step:
                    shape = [shape[axis] for axis in step["transpose"]]
                else:
                    shape = step["reshape"] if "reshape" in step else [len(range(*r)) for r in step["slice"]]
            found.append((shape, dtype))
    return found


def alone(records, arrays, record):
    """A file with only this command, so that no other op's checks can stand in for its own."""
    types, outs = operand_types(records), [record["out"], *record.get("other_outs", ())]
    first_out, kept = len(record["inputs"]), []
    for number, operand in enumerate([*record["inputs"], *outs]):
        kept.append(buffer("input" if number < first_out else "output", *types[operand], name=str(number)))
    numbers = list(range(first_out, len(kept)))
    fills = [command("fill", [], out, value=0) for out in numbers]  # For beta to read.
    moved = {"inputs": list(range(first_out)), "out": first_out, "other_outs": numbers[1:]}
    matrices, their_arrays, at = [], [], 0
    for each in records if "matrix" in record["attributes"] else ():
        if each["kind"] == "matrix":
            matrices.append(each)
            their_arrays += arrays[at : at + 3]
        at += {"matrix": 3, "state": 1, "constant": 1}.get(each["kind"], 0)
    return [PLAN, *kept, *matrices, *fills, record | moved], their_arrays


@pytest.fixture(scope="module")
def samples():
    """For each op, its commands in the kept files, each with its file."""
    found = defaultdict(list)
    for records, arrays in map(split, KEPT):
        for record in records:
            if record["kind"] == "command":
                found[record["op"]].append((records, arrays, record))
    return found


@pytest.mark.parametrize("op", IN_FILES)
def test_each_ops_changed_command_is_refused_or_runs(device, op, samples):
    assert samples[op], f"no kept plan file holds {op}; docs/saving.md says how to add one"
    for rng in seeded(crc32(op.encode()) + n for n in range(SCALE)):
        records, arrays, record = pick(rng, *samples[op])
        if op in NEED_THEIR_LOOP:
            original = records, arrays, records.index(record)
        else:
            original = *alone(records, arrays, record), -1
        assert runs(loaded(*original[:2], device.device), 0)
        for _ in range(device.share(12)):
            records, arrays, at = copy.deepcopy(original)
            if rng.random() < 0.4:
                fields = {name: records[at][name] for name in ("inputs", "out", "attributes")}
                mutate(rng, fields)
                records[at] |= fields
            else:
                mutate_operands(rng, records)
            if (plan := loaded(records, arrays, device.device)) and is_quick(plan):
                runs(plan, pick(rng, 1, 1, -1, 99))


@pytest.mark.parametrize("op", sorted(OPS.keys() - {*IN_FILES}))
def test_no_file_can_hold_the_other_ops(op):
    assert_refused(joined([PLAN, buffer("output"), command(op, [], 0)]), f"no op '{op}'")
