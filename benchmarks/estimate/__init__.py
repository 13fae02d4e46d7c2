"""What a plan would cost on an H100, estimated from the emulator's counts. See docs/estimate.md."""

from benchmarks.estimate.bounds import CommandEstimate, KernelEstimate
from benchmarks.estimate.plans import estimate

__all__ = ["CommandEstimate", "KernelEstimate", "estimate"]
