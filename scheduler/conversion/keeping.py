"""The commands that `convert` leaves as they are."""

from collections.abc import Iterable

from scheduler.ir import OPS, Command
from scheduler.program import Program, editor_of
from scheduler.program.provenance import layers_of


def may_convert(p: Program, command: Command, keep: frozenset[str]) -> bool:
    """A narrow product's sums are float32, so it would round a float64 total that it adds onto."""
    rounds_its_total = command.beta and command.out.dtype == "float64"
    provenance = editor_of(p).provenance
    is_kept = command in provenance.kept or not keep.isdisjoint(provenance.labels_of(command))
    return not rounds_its_total and not is_kept


def checked_names(p: Program, keep: str | Iterable[str]) -> frozenset[str]:
    if not isinstance(keep, Iterable):
        raise TypeError(f"convert: keep is a {type(keep).__name__}, but must be names of ops or commands")
    given = [keep] if isinstance(keep, str) else list(keep)
    names = dict.fromkeys(name for command in editor_of(p).commands for name in layers_of(command))
    for name in given:
        if not isinstance(name, str):
            raise TypeError(
                f"convert: keep holds a {type(name).__name__}, but must hold names of ops or commands"
            )
        if name not in OPS and name not in names:
            raise ValueError(
                f"convert: keep holds {name!r}, which is neither an op nor the name= of a command; "
                f"the program has the names {list(names)}"
            )
    return frozenset(given)
