"""The names of the state that a training step keeps beside its model's weights.

A plan file says nothing else of what a piece of state is for, so these names cannot change.
"""

from scheduler.program import RANDOM_KEY

RATE, STEP, GRADIENTS = "lr", "step", "gradients"
STEP_STATE = RATE, STEP, GRADIENTS, RANDOM_KEY
MOMENTS = "momentum_buffer", "exp_avg", "exp_avg_sq"  # Each parameter has its own, as in "fc.weight:exp_avg".


def is_step_state(name: str) -> bool:
    _, colon, key = name.rpartition(":")
    return name in STEP_STATE or name.startswith("loss_scale") or (bool(colon) and key in MOMENTS)
