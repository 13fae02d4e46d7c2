"""Who reads and writes each region of a command list, and how much memory is in use meanwhile."""

from scheduler.analysis.history import Access, Position
from scheduler.analysis.occupancy import counts_as_value
from scheduler.analysis.timeline import BEFORE_RUN, Timeline
