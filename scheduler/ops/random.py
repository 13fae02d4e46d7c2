"""Random numbers as a function of a key, so that a pass may repeat the command and get the same ones."""

from typing import Any

import numpy as np

from pykernels._internal import FLOAT32, native
from scheduler.ir import Call, Command, Op, Result
from scheduler.ir.fields import COUNT
from scheduler.ir.op import Signature, register

_OPERATIONS_A_NUMBER = 16


def _result(call: Call) -> Result:
    (key,) = call.inputs
    if key.shape or key.dtype != np.int64:
        raise TypeError(f"uniform: the key is {key.shape} {key.dtype}, but must be a 0-d int64")
    return (call.attributes["count"],), FLOAT32


def _scrambled(bits: Any) -> Any:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return bits


def _split_mix(command: Command, key: Any) -> Any:
    steps = np.arange(1, command.out.size + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (_scrambled(_scrambled(key.reshape(1).astype(np.uint64)) + steps) >> np.uint64(40)) / 2**24


register(
    Op(
        "uniform",
        Signature([1], {"count": COUNT}),
        _result,
        _split_mix,
        lambda c: native.uniform(),
        None,
        lambda c: _OPERATIONS_A_NUMBER * c.out.size,
    )
)
