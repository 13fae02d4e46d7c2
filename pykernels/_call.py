"""The road that every eager call takes from the user's arrays to the C++ module."""

from typing import NoReturn

import numpy as np

from pykernels import _native
from pykernels._arrays.host import Array, in_library_of, is_on_gpu, mark_written, readable, writable
from pykernels._arrays.libraries import QUICK_FORMS, current_stream, device_view, library_of
from pykernels._cuda import LEGACY_STREAM, check_no_stream, stream_handle

_CHANNELS_LAST = (0, 2, 3, 1)


def call(
    op: str,
    operation: _native.Operation,
    names: tuple[str, ...],
    inputs: tuple[Array, ...],
    out: Array | None,
    stream: object,
) -> Array:
    for array in inputs:
        if type(array) is not np.ndarray:
            break
    else:
        if stream is None and (out is None or type(out) is np.ndarray):
            return _native.call(operation, inputs, out)

    if type(out) in QUICK_FORMS and (forms := _quick_forms((*inputs, out))):
        handle = None if stream is None else stream_handle(op, stream)
        _native.call_on_arrays(operation, (*names[: len(inputs)], "out"), forms, handle)
        mark_written(out)
        return out

    named = dict(zip(names, inputs, strict=False))
    if out is not None:
        named["out"] = out
    on_gpu = [is_on_gpu(array) for array in named.values()]
    if all(on_gpu):
        return _call_on_gpu(op, operation, named, stream)
    if any(on_gpu):
        _refuse_mix(op, named, on_gpu)

    views = tuple([readable(op, name, array) for name, array in zip(names, inputs, strict=False)])
    check_no_stream(op, stream)
    if out is None:
        return in_library_of(inputs[0], _native.call(operation, views, None))
    _native.call(operation, views, writable(op, "out", out))
    mark_written(out)
    return out


def _quick_forms(arrays: tuple[Array, ...]) -> list[object] | None:
    forms = []
    for array in arrays:
        make = QUICK_FORMS.get(type(array))
        if make is None or (form := make(array)) is None:
            return None
        forms.append(form)
    return forms


def _call_on_gpu(
    op: str, operation: _native.Operation, named: dict[str, Array], given_stream: object
) -> Array:
    out, first = named.get("out"), next(iter(named.values()))
    if given_stream is not None:
        stream = stream_handle(op, given_stream)
    else:
        stream = (out is not None and current_stream(op, out)) or current_stream(op, first) or LEGACY_STREAM
    views = [device_view(op, name, array, stream, written=name == "out") for name, array in named.items()]
    context = _native.context_of(op, list(named), views, None)
    if out is not None:
        _native.call_on_device(context, operation, views, stream)
        mark_written(out)
        return out
    shape, dtype, is_channels_last = _native.describe_result(operation, views)
    order = _CHANNELS_LAST if is_channels_last else None
    out = library_of(op, first).empty(op, context, shape, dtype, order, stream)
    _native.call_on_device(context, operation, [*views, device_view(op, "out", out, stream)], stream)
    return out


def _refuse_mix(op: str, named: dict[str, Array], on_gpu: list[bool]) -> NoReturn:
    there, here = (list(named)[on_gpu.index(wanted)] for wanted in (True, False))
    (writable if here == "out" else readable)(op, here, named[here])  # It may be no array at all.
    view = device_view(op, there, named[there], LEGACY_STREAM)
    raise TypeError(
        f"{op}: {there} is on cuda:{max(view.device, 0)} but {here} is on the cpu; "
        "move one so that they match, for instance with pykernels.to_device"
    )
