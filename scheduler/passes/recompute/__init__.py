"""Lowers the peak by dropping values while they wait, and computing them again when they are next needed."""

from scheduler.passes.recompute.choice import leaner_listings

__all__ = ["leaner_listings"]
