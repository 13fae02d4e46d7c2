"""Runs a list of kernel calls in the least memory, with no Python between them."""

from scheduler.compiler import compile
from scheduler.conversion import Converter, compare, convert
from scheduler.frontends import TrainStep, from_torch, to_torch
from scheduler.frontends.dynamo import record_plans
from scheduler.ir import View
from scheduler.loading import load
from scheduler.plan import Plan
from scheduler.planner.packing import pack
from scheduler.program import Program
from scheduler.running import run

__all__ = [
    "Converter",
    "Plan",
    "Program",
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
