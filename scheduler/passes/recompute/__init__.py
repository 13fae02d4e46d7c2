"""Lowers the peak by dropping values while they wait, and computing them again when they are next needed."""

from scheduler.passes.recompute.eviction import Schedule
from scheduler.passes.recompute.rewriting import recompute, rewritten
from scheduler.passes.recompute.search import Search
