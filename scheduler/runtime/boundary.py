"""The boundary of a run. A plan is prepared for dense, aligned, separate arrays; others go through copies."""

from collections.abc import Iterable, Mapping
from itertools import combinations

import numpy as np

from pykernels._internal import Array, mark_written
from scheduler.devices.base import Native, overlap, overlaps_itself
from scheduler.ir import Buffer
from scheduler.ir.literals import is_literal, literal_array
from scheduler.runtime.executor import Executor

Arrays = dict[Buffer, Native]


def run_on(
    executor: Executor,
    inputs: Mapping[str, Array] | None,
    outputs: Mapping[str, Array] | None,
    stream: object,
) -> dict[str, Array]:
    inputs, outputs = {} if inputs is None else inputs, {} if outputs is None else outputs
    _check_names(executor, inputs, outputs)
    given = map(inputs.__getitem__, executor.inputs)
    arrays = [array for array in given if type(array) is np.ndarray or not is_literal(array)]
    handle = executor.device.stream(stream, (*outputs.values(), *arrays))
    sources = _take_inputs(executor, inputs, handle)
    targets = _take_outputs(executor, outputs, handle) if outputs else {}

    results, new, example = {}, {}, arrays[0] if arrays else None
    for name, buffer in executor.outputs.items():
        if name in outputs:
            results[name] = outputs[name]
        else:
            results[name], new[buffer] = executor.device.new_result(example, buffer, handle)
    try:
        with executor.device.lock:
            _run_through_copies(executor, sources, targets, new, handle)
    finally:
        donated = (inputs[buffer.name] for buffer in sources if buffer.donated and not executor.is_dry_run)
        for array in (*outputs.values(), *donated):
            mark_written(array)
    return results


def _run_through_copies(
    executor: Executor, sources: Arrays, targets: Arrays, new: Arrays, stream: int
) -> None:
    device, holds, used = executor.device, executor.holds, {}

    def can_use(array: Native, others: Iterable[Native]) -> bool:
        return (
            device.is_usable(array) and not holds(array) and not any(overlap(array, each) for each in others)
        )

    for buffer, array in sources.items():
        others = [other for each, other in sources.items() if each is not buffer] if buffer.donated else ()
        is_spared = buffer.donated and executor.is_dry_run
        used[buffer] = array if can_use(array, others) and not is_spared else device.stand_in(buffer, stream)
        if used[buffer] is not array:
            device.copy(used[buffer], array, stream)
    for buffer, array in targets.items():
        used[buffer] = array if can_use(array, used.values()) else device.stand_in(buffer, stream)
    for buffer, array in new.items():
        used[buffer] = array if device.is_usable(array) else device.stand_in(buffer, stream)

    executor.run(used, stream)

    copied = {buffer: array for buffer, array in (targets | new).items() if used[buffer] is not array}
    if any(isinstance(array, np.ndarray) for array in copied.values()):
        executor.runner.synchronize()  # The host is about to wait anyway, so a bad index can be reported now.
    for buffer, array in copied.items():
        device.copy(array, used[buffer], stream)


def _check_names(executor: Executor, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
    if type(inputs) is type(outputs) is dict and not outputs and inputs.keys() == executor.inputs.keys():
        return
    for role, given, declared in (("input", inputs, executor.inputs), ("output", outputs, executor.outputs)):
        if not isinstance(given, Mapping):
            raise TypeError(f"run: {role}s is a {type(given).__name__}, but must be a dict of arrays by name")
        for name in given:
            if name not in declared:
                raise ValueError(f"run: the plan has no {role} named {name!r}; it has {list(declared)}")
    if missing := [name for name in executor.inputs if name not in inputs]:
        raise ValueError(f"run: the plan needs the input {', '.join(map(repr, missing))}")


def _take_inputs(executor: Executor, given: Mapping[str, Array], stream: int) -> Arrays:
    arrays = {}
    for name, buffer in executor.inputs.items():
        array = given[name]
        if type(array) is not np.ndarray and is_literal(array):
            array = literal_array("run", array, buffer.dtype, f"the input {name!r}")
        elif type(array) is not np.ndarray or buffer.donated:
            is_written = buffer.donated and not executor.is_dry_run
            array = executor.device.take("run", f"the input {name!r}", array, stream, is_written)
        arrays[buffer] = _checked(array, buffer)
    return arrays


def _take_outputs(executor: Executor, given: Mapping[str, Array], stream: int) -> Arrays:
    arrays = {}
    for name, array in given.items():
        buffer = executor.outputs[name]
        view = executor.device.take("run", f"the output {name!r}", array, stream, True)
        arrays[buffer] = _checked(view, buffer)
        if overlaps_itself(view):
            raise ValueError(f"run: the output {name!r} overlaps itself; give each element its own memory")
        if executor.holds(view) and (state := executor.written_state_under(view)):
            raise ValueError(f"run: the output {name!r} overlaps the state {state.name!r}; both are written")
    for first, second in combinations(arrays, 2):
        if overlap(arrays[first], arrays[second]):
            raise ValueError(f"run: the outputs {first.name!r} and {second.name!r} overlap; both are written")
    return arrays


def _checked(array: Native, buffer: Buffer) -> Native:
    if array.dtype != buffer.dtype:
        raise TypeError(
            f"run: the {buffer.role} {buffer.name!r} is {array.dtype}, but must be {buffer.dtype}"
        )
    if array.shape != buffer.shape:
        raise ValueError(
            f"run: the {buffer.role} {buffer.name!r} is {array.shape}, but must be {buffer.shape}"
        )
    return array
