"""What each of a plan's buffers holds, and which layer and line of the user's it is there for."""

from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from scheduler.ir import Buffer, Command, Listing
from scheduler.ops.bundled import jobs_of
from scheduler.ops.staged import members_of
from scheduler.planner import Compiled
from scheduler.planner.assembly import PlannedBuffer

Kind: TypeAlias = Literal[
    "state",
    "optimizer",
    "constant",
    "output",
    "input",
    "forward",
    "recomputed",
    "backward",
    "update",
    "workspace",
    "gaps",
]
_Place: TypeAlias = tuple[str | None, str]  # A command's name and source line.


class Value(NamedTuple):
    """What a buffer holds from command `at` on. With None, it holds that before the run."""

    at: int | None
    kind: Kind
    layer: str = ""
    source: str = ""
    ops: tuple[str, ...] = ()


@dataclass(frozen=True)
class Holder:
    planned: PlannedBuffer
    buffer: Buffer | None  # A workspace has none.
    values: tuple[Value, ...]  # In order. There is at least one.
    merged: tuple[str, ...] = ()  # The buffers of the program that passes have put in this one.
    last_use: int | None = None

    def is_live(self, at: int) -> bool:
        """Whether it takes memory of the plan's at that command."""
        planned = self.planned
        return planned.role != "input" and (planned.offset is None or planned.start <= at < planned.end)

    def value_at(self, at: int) -> Value:
        """Its first value, if it is not in the arena at that command."""
        in_arena = self.planned.offset is not None and self.is_live(at)
        written = [each for each in self.values if in_arena and each.at is not None and each.at <= at]
        return written[-1] if written else self.values[0]


def holders_of(compiled: Compiled) -> list[Holder]:
    """One for each of `plan.buffers`."""
    listing, holders = compiled.listing, []
    uses, owners, merges = _Uses(listing), _Owners(compiled.source), _Merges(listing)
    # Names can repeat, and namesakes are planned in the listing's order.
    namesakes: dict[tuple[str, str], deque[Buffer]] = defaultdict(deque)
    for buffer in listing.buffers():
        namesakes[buffer.name, buffer.role].append(buffer)

    for planned in compiled.assembly.buffers:
        if planned.role == "workspace":
            value = _value(planned.start, listing.commands[planned.start], "workspace")
            holders.append(Holder(planned, None, (value,), last_use=planned.start))
            continue
        buffer, merged = namesakes[planned.name, planned.role].popleft(), merges.into(planned.name)
        repeats = merges.repeats_among((planned.name, *merged))
        values = [
            _value(at, writer, "forward" if buffer in uses.tapes else owners.kind_of(buffer, writer, repeats))
            for at, writer in uses.writes[buffer]
        ]
        if buffer.is_filled_before_run or not values:
            values.insert(0, owners.first_value(buffer, uses.first.get(buffer)))
        holders.append(Holder(planned, buffer, tuple(values), merged, uses.last.get(buffer)))
    return holders


def _value(at: int, command: Command, kind: Kind) -> Value:
    return Value(at, kind, str(command.name or ""), command.source, tuple(dict.fromkeys(_ops_in(command))))


def _ops_in(command: Command) -> Iterator[str]:
    """Its own, and those that were fused into it."""
    yield command.op
    if activation := command.attributes.get("activation"):
        yield activation
    for opcode, _ in command.attributes.get("expression", ()):
        yield from () if opcode in ("load", "constant") else (opcode,)


def _parts_of(command: Command) -> list[Command]:
    """The commands whose work it does. Those that share a launch may be of different layers."""
    return [member for job in jobs_of(command) or (command,) for member in members_of(job)]


class _Uses:
    def __init__(self, listing: Listing) -> None:
        self.writes: dict[Buffer, list[tuple[int, Command]]] = defaultdict(list)
        self.first: dict[Buffer, Command] = {}
        self.last: dict[Buffer, int] = {}
        # They hold forward values, even when a backward loop fills them again from a checkpoint.
        declared = (each.out.buffer for each in listing.commands if each.row.flow.is_tape)
        self.tapes = {buffer for buffer in declared if buffer.role == "temporary"}
        for at, command in enumerate(listing.commands):
            parts = _parts_of(command)
            writers = {out.buffer: part for part in parts for out in part.outs}
            for buffer in dict.fromkeys(out.buffer for out in command.outs):
                self.writes[buffer].append((at, writers.get(buffer, command)))
            for part in parts:
                for view in part.views:
                    self.first.setdefault(view.buffer, part)
            self.last |= {view.buffer: at for view in command.views}


class _Owners:
    """It reads the program as it was written, since fusion blurs the phases."""

    def __init__(self, source: Listing) -> None:
        self._lines = {str(each.name): each.source for each in reversed(source.commands) if each.name}
        passes = [each for each in source.commands if each.phase != "update"]
        self._has_update = any(each.phase != "forward" for each in source.commands)
        self._used_by_passes = {view.buffer.name for each in passes for view in each.views}

    def kind_of(self, buffer: Buffer, writer: Command | None, repeats: Container[_Place] = ()) -> Kind:
        if buffer.role == "state" and self._has_update and buffer.name not in self._used_by_passes:
            return "optimizer"
        if buffer.role != "temporary":
            return buffer.role
        if writer is None:
            return "forward"
        is_repeat = writer.phase == "forward" and (writer.name, writer.source) in repeats
        return "recomputed" if is_repeat else writer.phase

    def first_value(self, buffer: Buffer, user: Command | None) -> Value:
        """The moment "fc.weight:exp_avg" belongs to the layer "fc". Any other belongs to its first user."""
        kind, layer = self.kind_of(buffer, None), buffer.name
        while layer and layer not in self._lines:
            layer = layer.rpartition(".")[0]
        if layer and (user is None or kind == "optimizer"):
            return Value(None, kind, layer, self._lines[layer])
        return Value(None, kind, str(user.name or ""), user.source) if user else Value(None, kind)


class _Merges:
    def __init__(self, listing: Listing) -> None:
        self._kept = {buffer.name for buffer in listing.buffers()}
        self._dropped_for: dict[str, list[str]] = defaultdict(list)
        for dropped, kept in (pair for record in listing.records for pair in record.merged):
            self._dropped_for[kept].append(dropped)
        repeats = (each for each in listing.records if each.pass_name == "recompute" and each.figures)
        self._recomputed = {name: (each.layer, each.source) for each in repeats for name in each.buffers}

    def into(self, name: str) -> tuple[str, ...]:
        found, pending = dict[str, None](), [name]
        while pending:
            dropped = self._dropped_for.get(pending.pop(), ())
            new = [each for each in dropped if each not in found and each not in self._kept]
            found |= dict.fromkeys(new)
            pending += new
        return tuple(found)

    def repeats_among(self, names: Iterable[str]) -> set[_Place]:
        """The commands that make those values again. The second time that "x" is made, it is "x@1"."""
        originals = (name.rpartition("@")[0] for name in names)
        return {self._recomputed[name] for name in originals if name in self._recomputed}
