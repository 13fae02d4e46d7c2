"""Runs a list of kernel calls in the least memory, with no Python between them.

Write a `Program` in NumPy, or get one from a PyTorch module with `from_torch`. `compile` turns it into a
`Plan`, and `run` runs that. `TrainStep` does all three for the body of a PyTorch training loop.
"""

from scheduler.compiler import compile
from scheduler.conversion import Comparison, ComparisonRow, Converter, compare, convert
from scheduler.frontends import TrainStep, from_torch, to_torch
from scheduler.frontends.dynamo import record_plans
from scheduler.ir import Command, View
from scheduler.loading import load
from scheduler.plan import Plan
from scheduler.planner.assembly import Memory, PlannedBuffer
from scheduler.planner.packing import pack
from scheduler.program import Loop, Program
from scheduler.running import run
from scheduler.runtime.profiling import Profile
from scheduler.runtime.state import State

__all__ = [
    "Command",
    "Comparison",
    "ComparisonRow",
    "Converter",
    "Loop",
    "Memory",
    "Plan",
    "PlannedBuffer",
    "Profile",
    "Program",
    "State",
    "TrainStep",
    "View",
    "compare",
    "compile",
    "convert",
    "from_torch",
    "load",
    "pack",
    "record_plans",
    "run",
    "to_torch",
]
