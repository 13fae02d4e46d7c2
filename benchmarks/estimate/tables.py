"""The estimates as Markdown tables."""

from collections.abc import Mapping, Sequence

from benchmarks.estimate.bounds import CommandEstimate
from benchmarks.estimate.cases import CASES
from benchmarks.estimate.totals import Total, overall


def step_table(heading: str, groups: Mapping[str, Total], whole: Total) -> str:
    header = [heading, "Launches", "GB moved", "Instr./element", "Roofline, ms", "Est. bound, ms", "Limit"]
    rows = [
        [
            name,
            f"{total.launches:,}",
            f"{total.bytes_moved / 1e9:.2f}",
            _figure(total.instructions_per_element),
            f"{total.roofline * 1e3:.2f}",
            f"{total.seconds * 1e3:.2f}",
            _main_limit(total),
        ]
        for name, total in {**groups, "All": whole}.items()
    ]
    return _aligned([header, *rows])


def case_table(commands: Mapping[str, CommandEstimate]) -> str:
    header = ["Case", "Kernels", "Launches", "MB moved", "Bytes asked/element", "Instructions"]
    rows = [[*header, "Roofline, us", "Est. bound, us", "Limit"]]
    for name, command in commands.items():
        case, total = CASES[name], overall([command])
        rows.append(
            [
                name,
                ", ".join(dict.fromkeys(kernel.family for kernel in command.kernels)),
                f"{total.launches:,}",
                f"{total.bytes_moved / 1e6:.1f}",
                _figure(total.bytes_requested / total.elements),
                f"{_figure(case.instructions_per_unit(command))}/{case.unit}",
                f"{total.roofline * 1e6:,.1f}",
                f"{total.seconds * 1e6:,.1f}",
                _main_limit(total),
            ]
        )
    return _aligned(rows)


def _main_limit(total: Total) -> str:
    return total.limits.most_common(1)[0][0]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        " | ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
        for row in (rows[0], ["-" * width for width in widths], *rows[1:])
    ]
    return "\n".join(f"| {line} |" for line in lines)
