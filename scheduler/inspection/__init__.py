"""Looks at the user's Python: which line called us, and what its objects hold."""

from scheduler.inspection.collector import collector_paused
from scheduler.inspection.frames import user_line, warn
