"""Compares random PyTorch modules, imported and compiled, with eager PyTorch. None may be wrong or crash."""

import argparse
import gc
import logging
import multiprocessing
import sys
import time
from collections import Counter, defaultdict
from multiprocessing.connection import wait

import torch

import pykernels as pk
import scheduler
from tests.random_modules.checking import CRASHED, OUTCOMES, Verdict, check
from tests.random_modules.generating import generate
from tests.random_modules.shrinking import shrink

_PATIENCE = 300  # Seconds without any answer, after which the workers are taken to hang.
_SEEDS_A_WORKER = 1000  # PyTorch's caches grow with every trace.


def _work(pipe, device):
    while (seed := pipe.recv()) is not None:
        start = time.process_time()
        pipe.send((check(generate(seed), device), time.process_time() - start))


class _Worker:
    def __init__(self, device):
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=_work, args=(theirs, device))
        self.process.daemon, self.seeds = True, []
        self.process.start()
        theirs.close()

    def stop(self):
        self.process.kill()
        self.process.join()


def _checked(seeds, jobs, device):
    """Each seed, with its verdicts and its seconds of CPU. A worker that dies is replaced."""
    waiting, busy, idle = [*reversed(seeds)], {}, []
    while waiting or busy:
        while waiting and len(busy) < jobs:
            worker = idle.pop() if idle else _Worker(device)
            worker.seeds.append(waiting.pop())
            worker.pipe.send(worker.seeds[-1])
            busy[worker.pipe] = worker
        ready = wait(busy, _PATIENCE)
        for worker in [busy.pop(pipe) for pipe in ready or [*busy]]:
            if not ready:
                worker.stop()
            try:
                answer = worker.pipe.recv()
            except (EOFError, ConnectionError):
                worker.stop()
                reason = f"the process ended with status {worker.process.exitcode}" if ready else "it hung"
                answer = [Verdict("either", CRASHED, (reason,), reason)], 0
            if worker.process.is_alive() and len(worker.seeds) < _SEEDS_A_WORKER:
                idle.append(worker)
            else:
                worker.stop()
            yield worker.seeds[-1], *answer


def _warm_up():
    """Imports all that tracing needs before the fork, and keeps the collector from walking it."""
    layer = torch.nn.Linear(1, 1)
    scheduler.from_torch(layer, {"x": torch.ones(1)}, optimizer=torch.optim.SGD(layer.parameters()))
    gc.freeze()


def _survey(seeds, jobs, device):
    modules, tasks, reasons, seconds = Counter(), defaultdict(Counter), defaultdict(list), 0
    for seed, verdicts, taken in _checked(seeds, jobs, device):
        modules[max((each.outcome for each in verdicts), key=OUTCOMES.index)] += 1
        seconds += taken
        for verdict in verdicts:
            tasks[verdict.task][verdict.outcome] += 1
            for reason in verdict.reasons:
                reasons[verdict.outcome, reason].append(seed)
            if verdict.is_failure:
                last = verdict.detail.strip().splitlines()[-1][:200]
                print(f"Seed {seed}, {verdict.task}, {verdict.outcome}: {last}", flush=True)
        if modules.total() % 500 == 0:
            print(f"{modules.total()} of {len(seeds)}: {_listed(modules)}", flush=True)
    for outcome, reason in sorted(reasons, key=lambda key: (OUTCOMES.index(key[0]), -len(reasons[key]))):
        found = sorted(set(reasons[outcome, reason]))
        print(f"{len(found):6} {outcome}: {reason} (seeds {' '.join(map(str, found[:6]))})")
    for task, counts in tasks.items():
        print(f"{task.capitalize()}: {_listed(counts)}")
    print(f"PyTorch {torch.__version__}, {len(seeds)} modules: {_listed(modules)}")
    print(f"{seconds / len(seeds):.3f} s of CPU a module")
    return not (modules["wrong"] or modules["crashed"])


def _listed(counts):
    return "; ".join(f"{counts[each]} {each}" for each in OUTCOMES)


def _show(seed, is_whole, device):
    case = generate(seed)
    if is_whole:  # First, in case the check ends the process.
        print(f"# Seed {seed}\n{case.source}", flush=True)
    verdicts = check(case, device)
    worst = max(verdicts, key=lambda each: OUTCOMES.index(each.outcome))
    if not is_whole:
        if worst.is_failure and device == "cpu":
            case, verdict = shrink(case, worst)
            verdicts = [verdict]
        print(f"# Seed {seed}\n{case.source}")
    for verdict in verdicts:
        lines = f"{verdict.task}, {verdict.outcome}: {verdict.detail or ', '.join(verdict.reasons)}"
        print("\n".join(f"# {line}" for line in lines.splitlines()), flush=True)
    return not worst.is_failure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="how many modules")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds, in place of a range")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--show", type=int, nargs="+", metavar="SEED", help="print it, shrunk if it fails")
    parser.add_argument("--whole", action="store_true", help="with --show, do not shrink")
    options = parser.parse_args()
    logging.disable()  # PyTorch logs each trace that fails, and the tally has those already.
    torch.set_num_threads(1)
    pk.set_num_threads(1)
    if options.device == "cpu":  # Tracing starts CUDA, which a forked worker then could not use.
        _warm_up()
    if options.show:
        return 0 if min([_show(seed, options.whole, options.device) for seed in options.show]) else 1
    seeds = options.seeds or range(options.first, options.first + options.count)
    return 0 if _survey(seeds, options.jobs, options.device) else 1


if __name__ == "__main__":
    sys.exit(main())
