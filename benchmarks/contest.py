"""Times our kernel and its peers in turn, and reports the fastest peer's time over ours."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import inf

import numpy as np

ROUNDS = 10
ROUND_SECONDS = 0.01
HOPELESS = 1.6  # A peer that is this much slower than another after three rounds is timed no more.
LUCKY = 1.08  # A best round this far ahead of the next may be luck, so all contenders get more rounds.
OURS = "pykernels"

Call = Callable[[], object]


@dataclass(frozen=True)
class Case:
    name: str
    ours: Call  # Each returns its result.
    peers: dict[str, Call]
    work: float  # Floating-point operations, or bytes.
    reset: Call = lambda: None  # Puts back an output that the calls add to.
    tolerance: float = 1e-3
    kinds: tuple[str, ...] = ()  # For gates on only some cases.
    to_host: Callable[[object], np.ndarray] = lambda result: np.asarray(result).copy()


@dataclass(frozen=True)
class Outcome:
    name: str
    seconds: dict[str, float]
    work: float
    kinds: tuple[str, ...] = ()

    @property
    def fastest_peer(self) -> str:
        return min((name for name in self.seconds if name != OURS), key=self.seconds.__getitem__)

    @property
    def rate(self) -> float:
        return self.work / self.seconds[OURS]

    @property
    def ratio(self) -> float:
        return self.seconds[self.fastest_peer] / self.seconds[OURS]


def check(case: Case) -> None:
    case.reset()
    ours = case.to_host(case.ours())
    for name, peer in case.peers.items():
        case.reset()
        theirs = case.to_host(peer())
        error = np.abs(ours - theirs).max() / np.abs(theirs).max()
        assert error < case.tolerance, f"{case.name}: our result differs from {name}'s by {error:.1e}"


def wait_for_idle_threads() -> None:
    """Each library's threads spin for a while after its last call."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def seconds_per_call(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def time_in_turn(calls: dict[str, Call], rounds: int = ROUNDS) -> dict[str, float]:
    """Each contender's best round. A round is at least two calls, unless one takes several rounds' time."""
    times = {name: [inf, inf] for name in calls}  # The two best.
    running = list(calls)
    for done in range(1, 3 * rounds + 1):
        for name in running:
            wait_for_idle_threads()
            first = seconds_per_call(calls[name], 1)
            repeats = max(1, round(ROUND_SECONDS / min(first, times[name][0])))
            taken = first if first > 4 * ROUND_SECONDS else seconds_per_call(calls[name], repeats)
            times[name] = sorted([*times[name], taken])[:2]
        leader = min((name for name in calls if name != OURS), key=times.__getitem__)
        if done >= 3:
            running = [
                name for name in calls if name == OURS or times[name][0] <= HOPELESS * times[leader][0]
            ]
        if done >= rounds and all(
            times[name][1] < LUCKY * times[name][0] for name in {OURS, leader} & {*calls}
        ):
            break
    return {name: best for name, (best, _) in times.items()}


def compete(case: Case, rounds: int = ROUNDS) -> Outcome:
    check(case)
    return Outcome(case.name, time_in_turn({OURS: case.ours, **case.peers}, rounds), case.work, case.kinds)


def ratios_of(outcomes: Iterable[Outcome]) -> dict[str, float]:
    return {outcome.name: outcome.ratio for outcome in outcomes}


def geometric_mean(ratios: Iterable[float]) -> float:
    return float(np.exp(np.mean(np.log(list(ratios)))))


def table(title: str, outcomes: list[Outcome], limit: float) -> list[str]:
    """`limit` is the machine's best rate, in units of work a second."""
    lines = [f"{title:<44}{'ours, us':>11}{'peer, us':>11}  {'fastest peer':<22}{'ratio':>6}{'of limit':>10}"]
    for outcome in outcomes:
        ours, peer = outcome.seconds[OURS], outcome.fastest_peer
        lines.append(
            f"  {outcome.name:<42}{ours * 1e6:>11.1f}{outcome.seconds[peer] * 1e6:>11.1f}  {peer:<22}"
            f"{outcome.ratio:>6.2f}{outcome.rate / limit:>10.0%}"
        )
    return [*lines, f"  {'geometric mean':<88}{geometric_mean(each.ratio for each in outcomes):>6.2f}", ""]
