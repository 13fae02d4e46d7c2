"""From a program's commands to all that a run needs: the passes, the budget, kernels and addresses."""

from scheduler.planner.planning import Compiled, compile_listing
