"""A loop's body runs once in Python, so `step = step * 0.5` carries nothing to the next round. This warns."""

from scheduler.program.rebinding.watch import Watch
