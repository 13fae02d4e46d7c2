"""What the report says about a plan, as JSON for its scripts to draw."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from scheduler.ir import Command, Record
from scheduler.planner import Compiled
from scheduler.report.totals import KINDS, peak_as_written, totals_of
from scheduler.report.values import Holder, holders_of

Json: TypeAlias = dict[str, Any]


def contents(compiled: Compiled, device: str) -> Json:
    source, options, listing, assembly = compiled
    holders = holders_of(compiled)
    live, peak, by_kind = totals_of(compiled, holders)
    makers = {out.buffer.name: each for each in reversed(source.commands) for out in each.outs}
    return {
        "device": device,
        "optimize": options.optimize,
        "disabled": options.disable,
        "total": assembly.memory.total,
        "arena": assembly.memory.arena,
        "asWritten": peak_as_written(source),
        "budget": next((each.figures for each in listing.records if each.pass_name == "budget"), None),
        "live": live,
        "peak": peak,
        "parts": [
            {"kind": kind, "title": KINDS[kind][0], "note": KINDS[kind][1], "nbytes": nbytes}
            for kind, nbytes in by_kind.items()
        ],
        "buffers": [_buffer(holder, peak, makers) for holder in holders],
        "commands": [
            {"text": repr(command), "kernel": kernel, **_place(command)}
            for command, kernel in zip(listing.commands, assembly.kernels, strict=True)
        ],
        "loops": list(_loops(listing.commands)),
        "records": [_record(each) for each in listing.records if each.pass_name != "budget"],
    }


def _place(command: Command | None) -> Json:
    return {"layer": str(command.name or ""), "source": command.source} if command else {}


def _buffer(holder: Holder, peak: int, makers: Mapping[str, Command]) -> Json:
    buffer = holder.buffer
    return vars(holder.planned) | {
        "type": buffer and f"{buffer.shape} {buffer.dtype}",
        "isAtPeak": holder.is_live(peak),
        "values": [each._asdict() for each in holder.values],
        "shown": holder.values.index(holder.value_at(peak)),
        "merged": [{"name": name, **_place(makers.get(name))} for name in holder.merged],
        "lastUse": holder.last_use,
    }


def _record(record: Record) -> Json:
    fields = {
        "pass": record.pass_name,
        "change": record.change,
        "layer": str(record.layer or ""),
        "source": record.source,
        "refusal": record.refusal,
        "buffers": record.buffers,
        "figures": record.figures,
    }
    return {key: value for key, value in fields.items() if value}


def _loops(commands: Sequence[Command]) -> Iterator[Json]:
    opened: list[tuple[int, list[int]]] = []  # Where each loop starts, and its exits so far.
    for at, command in enumerate(commands):
        if command.row.flow.bracket == "open":
            opened.append((at, []))
        elif command.row.flow.bracket == "exit":
            opened[-1][1].append(at)
        elif command.row.flow.bracket == "close":
            start, exits = opened.pop()
            rounds = commands[start].attributes["rounds"]
            yield {"start": start, "end": at + 1, "rounds": rounds, "depth": len(opened), "exits": exits}
