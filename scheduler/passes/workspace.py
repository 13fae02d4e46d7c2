"""Adds the kernels' workspace to the memory in use, so that reorder and merge judge the true peak."""

from scheduler.analysis import Timeline
from scheduler.devices.base import prepare_all
from scheduler.ir import Record
from scheduler.passes.context import Context


def count_workspaces(timeline: Timeline, context: Context) -> list[Record]:
    """Only once commands have their strides, and only on a timeline that has just been reset."""
    timeline.occupancy.add_workspaces(workspace_bytes(timeline, context))
    return []


def workspace_bytes(timeline: Timeline, context: Context) -> list[int]:
    launches = prepare_all(timeline.listing().commands, context.prepare)
    return [launch.workspace_bytes if launch else 0 for launch in launches]
