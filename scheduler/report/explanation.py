"""The text of `plan.explain()`."""

from collections.abc import Iterator

from scheduler.ir import Record
from scheduler.planner import Compiled


def explain(compiled: Compiled) -> str:
    listing, assembly = compiled.listing, compiled.assembly
    memory, commands = assembly.memory, listing.commands
    lines = [
        f"{len(commands)} commands, with {sum(c.row.cost(c) for c in commands):,} arithmetic operations "
        "(a loop's counted once)",
        f"arena {memory.arena:,} bytes, lower bound {memory.lower_bound:,}; "
        f"with state, constants and outputs {memory.total:,}",
        *(record.change for record in listing.records if record.pass_name == "budget"),
        "",
    ]
    for at, (command, kernel) in enumerate(zip(commands, assembly.kernels, strict=True)):
        notes = filter(
            None, (str(command.out.shape), kernel, command.name and str(command.name), command.source)
        )
        lines.append(f"{at:>4} {command.phase:<8} {'  ' * len(command.scope)}{command}  # {'; '.join(notes)}")
    if listing.savings:
        lines.append(f"\n{'saved by':<10}{'commands':>9}{'bytes at the peak':>20}")
        lines += [f"{name:<10}{fewer:>9}{lower:>20,}" for name, fewer, lower in listing.savings]
    for name in dict.fromkeys(record.pass_name for record in listing.records if record.pass_name != "budget"):
        lines += _section(name, [record for record in listing.records if record.pass_name == name])
    return "\n".join(lines)


def _section(name: str, records: list[Record]) -> Iterator[str]:
    done = [record for record in records if record.refusal is None]
    yield f"\n{name}: {len(done)} done, {len(records) - len(done)} refused"
    yield from (f"  done     {record.source}: {record.change}" for record in done)
    yield from (f"  refused  {r.source}: {r.change}: {r.refusal}" for r in records if r.refusal)
