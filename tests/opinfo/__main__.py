"""`make test-opinfo`: how much of PyTorch's own op tests `from_torch` passes. No sample may be wrong."""

import argparse
import fnmatch
import json
import sys
from collections import Counter
from pathlib import Path

import torch

from tests.opinfo.checking import AGREES, CRASHED, REFUSED, SHAPE_ONLY, WRONG, check
from tests.opinfo.samples import ENTRIES, SUITES

LEAST_WORKING = 400  # Entries that agree on every sample tried, in the first suite.
RECORD = Path("build/opinfo.json")


def standing(kinds):
    if kinds & {WRONG, CRASHED}:
        return "fail"
    if not kinds or kinds == {REFUSED}:
        return "are refused" if kinds else "have no sample"
    if REFUSED in kinds:
        return "work in part"
    return "work" if kinds == {AGREES} else f"work, checked for {SHAPE_ONLY}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries to run, such as add or 'masked.*'; by default, all")
    parser.add_argument("--suites", default=",".join(SUITES), help="with commas between them")
    parser.add_argument("--samples", type=int, default=32, help="the most for an entry in float32")
    parser.add_argument("--other-samples", type=int, default=6, help="the most in each other suite")
    parser.add_argument("--again", help=f"only what stood so in {RECORD}, such as fail or 'work in part'")
    parser.add_argument("--verbose", action="store_true", help="show the refusals too")
    options = parser.parse_args()
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    names = [name for name in ENTRIES if any(fnmatch.fnmatch(name, each) for each in options.names or "*")]
    is_good = True
    for suite in options.suites.split(","):
        known, counts, samples = record.setdefault(suite, {}), Counter(), Counter()
        for name in (each for each in names if not options.again or known.get(each) == options.again):
            most = options.samples if suite == "float32" else options.other_samples
            verdicts = check(ENTRIES[name], suite, most)
            known[name] = standing({each.kind for each in verdicts})
            counts[known[name]] += 1
            samples.update(each.kind for each in verdicts)
            for kind in (WRONG, CRASHED, *[REFUSED] * options.verbose):
                if found := [each for each in verdicts if each.kind == kind]:
                    print(f"{name}, {suite}: {len(found)} of {len(verdicts)} {kind}, as #{found[0].number}")
                    print(f"  {found[0].detail}", flush=True)
        print(f"PyTorch {torch.__version__}, {suite}: of {counts.total()} entries,", _listed(counts))
        print(f"  Of {samples.total()} samples:", _listed(samples), flush=True)
        is_whole = suite == "float32" and counts.total() == len(ENTRIES)
        is_good &= not counts["fail"] and (not is_whole or counts["work"] >= LEAST_WORKING)
        RECORD.parent.mkdir(exist_ok=True)
        RECORD.write_text(json.dumps(record, indent=1))
    return 0 if is_good else 1


def _listed(counts):
    return "; ".join(f"{count} {what}" for what, count in counts.most_common())


if __name__ == "__main__":
    sys.exit(main())
