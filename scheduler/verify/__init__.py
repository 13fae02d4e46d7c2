"""Proves that a finished plan uses its memory safely.

It reads only the commands, their strides and the arena's offsets. It shares no logic with the passes, their
analysis or the packer, so that a mistake in one of those is not repeated here.
"""

from scheduler.ir.commands import Listing
from scheduler.verify.accesses import checked_accesses
from scheduler.verify.arena import Arena, check_bounds
from scheduler.verify.loops import Loops
from scheduler.verify.sharing import check_sharing
from scheduler.verify.written import check_written


def verify(listing: Listing, arena: Arena) -> None:
    """Raises `RuntimeError` for the first broken rule. Each check relies on those before it."""
    commands = listing.commands
    loops = Loops(commands)
    accesses = checked_accesses(listing)
    check_bounds(commands, accesses, arena)
    check_written(commands, accesses, loops)
    check_sharing(commands, accesses, loops, arena)
