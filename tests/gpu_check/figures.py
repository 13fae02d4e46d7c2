"""The gates' records as the table of docs/performance.md."""

import json
from collections import defaultdict
from statistics import geometric_mean
from typing import Any

Record = dict[str, Any]
COLUMNS = ("Against the fastest peer", "Cases", "Geometric mean", "Worst", "Best", "Target", "Floor")


def _line(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def _described(case: Record) -> str:
    return f"{case['ratio']:.2f} ({case['case']}: {case['seconds']['pykernels'] * 1e6:,.1f} µs)"


def _row(title: str, cases: list[Record], end: Record) -> str:
    """A mean that misses its target is in bold."""
    ranked = sorted(cases, key=lambda case: case["ratio"])
    mean, target = geometric_mean(case["ratio"] for case in cases), end.get("target")
    return _line(
        title,
        len(cases) if end else f"{len(cases)}, unfinished",
        f"**{mean:.2f}**" if target and mean < target else f"{mean:.2f}",
        _described(ranked[0]),
        _described(ranked[-1]) if len(cases) > 1 else "",
        target or "",
        end.get("floor") or "",
    )


def figures_table(json_lines: str) -> str:
    # A step that is killed may leave half a line.
    records = [json.loads(line) for line in json_lines.splitlines(keepends=True) if line.endswith("}\n")]
    cases: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        if "case" in record:
            cases[record["gate"]].append(record)
    if not cases:
        return ""
    ends = {record["gate"]: record for record in records if "mean" in record}
    machines = dict.fromkeys(record["machine"] for record in records if "machine" in record)
    rows = [_row(title, found, ends.get(title, {})) for title, found in cases.items()]
    return "\n".join([*machines, "", _line(*COLUMNS), "|---" * len(COLUMNS) + "|", *rows, ""])
