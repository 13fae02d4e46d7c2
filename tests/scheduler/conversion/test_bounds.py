"""Random programs, converted, against bounds that follow from each type's rounding alone."""

import numpy as np
import pytest

import scheduler
from tests.support.arrays import generators, pick
from tests.support.interpreter import Interpreter
from tests.support.programs import RandomProgram

# Half a step: as a share of the value, and at the least.
ROUNDING = {"float16": (2.0**-11, 2.0**-25), "bfloat16": (2.0**-8, 0)}
TRIALS, MARGIN = 10, 1.25


class Disturbed(Interpreter):
    """Moves every float by a whole rounding error, either way, each time it is read or written."""

    def __init__(self, program, rng, dtype, ranges):
        super().__init__(program)
        self.rng, self.dtype, self.ranges = rng, dtype, ranges

    def moved(self, values, step):
        return values + step * self.rng.choice([-1, 1], values.shape) if values.dtype.kind == "f" else values

    def run_command(self, command):
        reads = list(map(self.read, command.reads))
        share, least = ROUNDING.get(self.dtype, (2.0**-24, 0))
        if self.dtype == "int8" and command.row.precision.quantized_as:
            reads[:2] = (
                self.moved(reads[i], self.ranges[command.source, command.out.buffer.name, i] / 254)
                for i in (0, 1)
            )
        found = command.row.reference(command, *(self.moved(r, abs(r) * share + least) for r in reads))
        for out, result in zip(command.outs, found if command.other_outs else [found], strict=True):
            self.write(out, self.moved(np.asarray(result), abs(result) * share + least))


class Ranging(Interpreter):
    def __init__(self, program):
        super().__init__(program)
        self.ranges = {}

    def run_command(self, command):
        for i, view in enumerate(command.inputs[:2]):
            key = command.source, command.out.buffer.name, i
            self.ranges[key] = max(self.ranges.get(key, 0), np.abs(self.read(view)).max(initial=0))
        super().run_command(command)


def shares_of_the_bound(device, dtype, bound_of, count):
    for rng in generators(count):
        made = RandomProgram(rng)
        exact = Ranging(made.p)
        expected = exact.run(made.inputs) | exact.named("state")
        if exact.largest > 300:
            continue
        bounds = dict.fromkeys(expected, 1e-30)
        for _ in range(TRIALS):
            trial = Disturbed(made.p, rng, bound_of, exact.ranges)
            for name, values in (trial.run(made.inputs) | trial.named("state")).items():
                bounds[name] = max(bounds[name], MARGIN * np.abs(values - expected[name]).max())
        converted = scheduler.convert(made.p, dtype, calibration=[made.inputs])
        plan = device.compile(converted, optimize=pick(rng, True, True, False))
        actual = scheduler.run(plan, {name: array.copy() for name, array in made.inputs.items()})
        assert all(values.dtype == np.float64 for values in actual.values())
        actual |= {name: np.array(values) for name, values in plan.state.items()}
        yield max(np.abs(values - expected[name]).max() / bounds[name] for name, values in actual.items())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_converted_programs_stay_within_their_rounding(device, dtype):
    shares = []
    for share in shares_of_the_bound(device, dtype, dtype, device.share(80)):
        assert share <= 1
        shares.append(share)
    assert np.mean(np.array(shares) > 0.01) > 0.3


def test_a_coarser_type_breaks_the_bound(device):
    assert max(shares_of_the_bound(device, "bfloat16", "float16", 40)) > 1
