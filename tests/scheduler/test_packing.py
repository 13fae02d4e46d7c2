import signal
from itertools import permutations

import numpy as np
import pytest

import scheduler
from scheduler.planner import packing
from tests.support.arrays import generators, pick
from tests.support.packing import checked_height, lower_bound, perfect_problem, training_problem

# At most 4 bytes are alive at once, but every packing takes 5.
AWKWARD = [(0, 1, 2), (0, 2, 2), (1, 3, 1), (1, 4, 1), (2, 3, 1), (2, 4, 1), (3, 5, 2), (4, 5, 2)]


def random_blocks(rng, count, times, sizes):
    starts = rng.integers(times, size=count).tolist()
    return [(start, start + int(rng.integers(1, 5)), int(rng.integers(1, sizes))) for start in starts]


def least_height(blocks, alignment):
    """Any packing can be had by dropping the blocks in some order."""

    def height(order):
        tops = [0] * max(end for _, end, _ in blocks)
        for start, end, size in order:
            tops[start:end] = [-(-max(tops[start:end]) // alignment) * alignment + size] * (end - start)
        return max(tops)

    return min(map(height, set(permutations(blocks))))


def crowded_problem():
    """Too tight for the greedy passes, and too large for the search to exhaust."""
    rng = np.random.default_rng(0)
    blocks = perfect_problem(rng, 1500, 1024)
    return [block for block in blocks if rng.random() < 0.9]


def test_blocks_alive_together_share_no_bytes():
    for rng in generators(200):
        starts = rng.integers(-5, 15, size=rng.integers(30))
        blocks = [(start, start + rng.integers(8), rng.integers(100)) for start in starts]
        alignment = pick(rng, 1, 7, 64)
        checked_height(blocks, scheduler.pack(blocks, alignment=alignment), alignment)


def test_lifetimes_are_half_open():
    assert scheduler.pack([(0, 2, 10), (2, 4, 10), (1, 3, 5)], capacity=15) == [0, 0, 10]


def test_blocks_that_take_no_space_need_no_capacity():
    assert scheduler.pack([], capacity=0) == []
    assert scheduler.pack([(3, 3, 100), (0, 9, 0)], capacity=0) == [0, 0]


def test_the_topmost_block_is_not_padded():
    assert scheduler.pack([(0, 2, 17), (1, 3, 15)], alignment=16, capacity=33) == [16, 0]


def test_tiny_problems_agree_with_brute_force():
    for rng in generators(150):
        blocks = random_blocks(rng, rng.integers(2, 7), times=5, sizes=pick(rng, 4, 12))
        alignment = pick(rng, 1, 2, 3, 4, 8)
        least = least_height(blocks, alignment)
        offsets = scheduler.pack(blocks, alignment=alignment, capacity=least)
        assert checked_height(blocks, offsets, alignment) == least
        with pytest.raises(ValueError, match="cannot fit"):
            scheduler.pack(blocks, alignment=alignment, capacity=least - 1)


def test_the_search_proves_what_the_lower_bound_cannot():
    assert (lower_bound(AWKWARD), least_height(AWKWARD, 1)) == (4, 5)
    assert checked_height(AWKWARD, scheduler.pack(AWKWARD)) == 5
    with pytest.raises(ValueError, match="cannot fit in 4 bytes, since every packing takes at least 5"):
        scheduler.pack(AWKWARD, capacity=4)


@pytest.mark.parametrize("scale", [1, 2**47])
def test_perfect_packings_are_found(scale):
    for rng in generators(10):
        blocks = [(start, end, size * scale) for start, end, size in perfect_problem(rng, 80, 256)]
        assert checked_height(blocks, scheduler.pack(blocks, capacity=256 * scale)) == 256 * scale


def test_what_is_known_to_fit_is_never_refused():
    """With gaps and padding, the search has more choices than in a perfect packing."""
    for rng in generators(100):
        tiles = [block for block in perfect_problem(rng, 30, 32) if rng.random() < 0.9]
        blocks = [(start, end, 8 * size - pick(rng, 0, 0, 3, 7)) for start, end, size in tiles]
        assert checked_height(blocks, scheduler.pack(blocks, alignment=8, capacity=256), 8) <= 256


def test_hard_problems_come_near_the_bound_with_no_capacity():
    for seed in range(5):
        blocks = perfect_problem(np.random.default_rng(seed), 200, 1024)
        assert checked_height(blocks, scheduler.pack(blocks)) <= 1.1 * 1024


def test_the_same_blocks_get_the_same_offsets():
    blocks = perfect_problem(np.random.default_rng(0), 150, 1024)
    assert scheduler.pack(blocks) == scheduler.pack(blocks) == scheduler.pack(blocks, capacity=2048)


def test_many_blocks_alive_at_once():
    blocks = training_problem(np.random.default_rng(0), 20_000)
    assert checked_height(blocks, scheduler.pack(blocks, alignment=256), 256) <= 1.01 * lower_bound(blocks)


def test_cannot_fit_is_told_from_gave_up(monkeypatch):
    with pytest.raises(ValueError, match="cannot fit in 19 bytes, since 20 are alive at once"):
        scheduler.pack([(0, 2, 10), (1, 3, 10)], capacity=19)
    with pytest.raises(ValueError, match="cannot fit in 20 bytes, since every packing takes at least 26"):
        scheduler.pack([(0, 2, 10), (1, 3, 10)], alignment=16, capacity=20)
    monkeypatch.setattr(packing, "_CAPACITY_STEPS", 10**6)
    with pytest.raises(ValueError, match="gave up on fitting 1024 bytes"):
        scheduler.pack(crowded_problem(), capacity=1024)


def test_a_signal_interrupts_the_search(monkeypatch):
    monkeypatch.setattr(packing, "_CAPACITY_STEPS", 10**15)  # It would never give up.
    blocks = crowded_problem()
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
    try:
        with pytest.raises(KeyboardInterrupt):
            scheduler.pack(blocks, capacity=1024)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


@pytest.mark.parametrize(
    "block", [(2, 1, 1), (0, 1, -1), (0, 1), (0, 1, 0.5), (0, 1, 2**62), (0, 2**63, 1), iter((0, 1, 1))]
)
def test_bad_blocks_are_refused(block):
    with pytest.raises((ValueError, TypeError), match=r"block 1|add up"):
        scheduler.pack([(0, 1, 1), block])
