"""`TrainStep` against PyTorch's loop: the whole process's memory, the speed, and what a new shape costs."""

import json
import subprocess
import sys

import pytest

from benchmarks.contest import OURS, Case
from benchmarks.cpu import fine_tuning
from benchmarks.cpu.gates import Bar, Gate
from tests.support.stock_models import without_dropout

MIB = 2**20
BUDGET = "1950MiB"
# The batch, the budget, and the most that our peak may be of each peer's.
PEAKS = {
    "in a budget": ((4, 512), BUDGET, {"eager": 0.4, "checkpoints": 0.65}),
    "short": ((2, 256), None, {"eager": 1.0}),
}
PEERS = {"eager": "PyTorch", "checkpoints": "PyTorch with checkpoints"}
MOST_OVERHEAD = 200 * MIB  # Beyond the loaded model, the optimizer's state and the arena.
MOST_A_SHAPE = 10 * MIB
MOST_SECONDS_FOR_A_SHAPE = 2
IN_A_BUDGET = Gate("GPT-2's TrainStep in a budget", Bar(1.0, 1.0))
STEP_ROUNDS = 3


def process(model, contender, size, *lengths, budget=None, small=False):
    command = [sys.executable, "-m", fine_tuning.__name__, model, contender, *map(str, (size, *lengths))]
    command += ["--budget", budget] * bool(budget) + ["--small"] * small
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


@pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")  # A small run has no peers to chart.
@pytest.mark.parametrize("way", PEAKS)
def test_the_process(way, chart_peaks, report, small):
    (size, length), budget, shares = PEAKS[way]
    if small and budget is None:
        pytest.skip("one is enough to check the script")
    ours = process("GPT-2", "pykernels", size, *[6 if small else length] * 2, budget=budget, small=small)
    last = ours["steps"][-1]
    overhead = last["peak"] - ours["loaded"] - ours["moments"] - last["arena"]
    if small:
        assert last["peak"] > last["planned"] > 0
        return

    def all_peaks():
        theirs = {PEERS[it]: process("GPT-2", it, size, length, length)["steps"][-1]["peak"] for it in shares}
        return {OURS: last["peak"]} | theirs

    found = chart_peaks(f"GPT-2 at {size}x{length}", all_peaks)
    peaks = {peer: found[PEERS[peer]] for peer in shares}
    report.append(
        f"GPT-2, {size}x{length}, budget {budget}: the process peaks at {last['peak'] / MIB:.0f} MiB, with "
        f"{last['planned'] / MIB:.0f} planned and {overhead / MIB:.0f} beyond the model, moments and arena; "
        + ", ".join(f"{peer} {peak / MIB:.0f} ({last['peak'] / peak:.2f})" for peer, peak in peaks.items())
    )
    assert overhead <= MOST_OVERHEAD
    assert all(last["peak"] <= share * peaks[peer] for peer, share in shares.items())


def test_the_speed_in_a_budget(hold, measure, small):
    """The two drop other values, so their losses are only near."""
    models = [fine_tuning.stock_model("GPT-2", small) for _ in range(2)]
    models = [*map(without_dropout, models)] if small else models
    batch = fine_tuning.batch_for("GPT-2", models[0], *(2, 6) if small else PEAKS["in a budget"][0])
    ours = fine_tuning.step_for("pykernels", models[0], memory_budget=BUDGET)
    eager = fine_tuning.step_for("eager", models[1])
    work = 6 * batch["input_ids"].numel() * sum(each.numel() for each in models[0].parameters())
    case = Case("4x512", lambda: ours(**batch), {"PyTorch": lambda: eager(**batch)}, work, tolerance=0.05)
    hold(
        IN_A_BUDGET,
        lambda: {it.name: it.ratio for it in measure(IN_A_BUDGET.title, [case], "fma", STEP_ROUNDS)},
        is_charted=True,
    )


def test_many_shapes(report, small):
    """The largest comes first, and the second shape is run twice, so that its step can be taken off."""
    if small:
        pytest.skip("test_the_process checks the script")
    others = range(124, 44, -4)
    largest, second, again, *rest = process("DistilBERT", "pykernels", 8, 128, others[0], *others)["steps"]
    seconds, growth = second["seconds"] - again["seconds"], (rest[-1]["peak"] - largest["peak"]) / len(others)
    report.append(
        f"DistilBERT, 8x128: the first call takes {largest['seconds']:.1f} s; "
        f"a second shape adds {seconds:.2f} s, and each of {len(others)} adds {growth / MIB:.1f} MiB"
    )
    assert seconds < MOST_SECONDS_FOR_A_SHAPE
    assert growth < MOST_A_SHAPE
