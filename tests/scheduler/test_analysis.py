import numpy as np
import pytest

import scheduler
from pykernels import _native
from scheduler.analysis import Timeline
from scheduler.ir.regions import box_of, fills_its_box
from tests.support.arrays import generators, pick
from tests.support.interpreter import element_numbers


def random_part(rng, view):
    view = pick(rng, view, view, view.T, view.reshape(-1), view.reshape(-1, 20))
    for axis, size in enumerate(view.shape):
        first = rng.integers(size)
        span = slice(first, first + pick(rng, 1, 1, 3, 10, size), pick(rng, 1, 1, 2))
        view = view[(slice(None),) * axis + (span,)]
    return view[::-1] if rng.random() < 0.2 else view


def test_a_box_holds_its_view():
    for rng in generators(300):
        whole = scheduler.Program().buffer(pick(rng, (20, 7), (4, 1, 5, 6), (100,)), "float32")
        view = random_part(rng, whole)
        inside = set(element_numbers(whole)[tuple(slice(*span) for span in box_of(view))].flat)
        elements = set(element_numbers(view).flat)
        assert elements <= inside
        assert fills_its_box(view) == (elements == inside)


@pytest.mark.parametrize("gives_up", [False, True])
def test_a_long_history_answers_as_a_scan_does(gives_up, monkeypatch):
    """A search that gives up may name too many accesses, but never too few."""
    monkeypatch.setattr("scheduler.analysis.history._MOST_MISSES", 2 if gives_up else 1000)
    for rng in generators(6):
        p = scheduler.Program()
        whole = p.buffer(pick(rng, (200, 3), (3, 200), (20, 30)), "float32")
        for _ in range(150):
            pick(rng, p.sum, lambda view, p=p: p.fill(view, 1))(random_part(rng, whole))
        uses = Timeline(p._editor.listing())
        for _ in range(60):
            first, second = map(int, rng.integers(150, size=2))
            uses.put(first, uses[second])
            view, only_writes = random_part(rng, whole), pick(rng, False, True)
            elements = set(element_numbers(view).flat)
            met = {
                access.at
                for access in uses.of_buffer(whole.buffer)
                if access.writes >= only_writes and elements & set(element_numbers(access.view).flat)
            }
            found = [access.at for access in uses.before(view, second, only_writes)][::-1]
            found += [access.at for access in uses.after(view, second - 1, only_writes)]
            assert found == sorted(found)
            assert met <= set(found) if gives_up or view.placement is None else met == set(found)


def test_the_load_profile_agrees_with_an_array():
    for rng in generators(30):
        steps = int(rng.integers(1, 40))
        profile, load = _native.LoadProfile(steps), np.zeros(steps, int)
        for _ in range(30):
            first, end, low, high = map(int, rng.integers(steps + 2, size=4))
            profile.add(first, end, size := int(rng.integers(100)))
            load[first:end] += size
            assert profile.highest(low, high) == load[low:high].max(initial=0)
