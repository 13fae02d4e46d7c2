"""Checks a function of views against one of PyTorch's tensors."""

import numpy as np
import torch

import scheduler
from tests.support.plans import normal, program_with


def check_with_gradients(ours, theirs, arrays, device="cpu"):
    """Compares the result, and the gradient in each of the float64 arrays."""
    inputs = {f"x{number}": np.asarray(array) for number, array in enumerate(arrays)}
    tensors = [torch.tensor(array, requires_grad=True) for array in inputs.values()]
    result = theirs(*tensors)
    seed = np.asarray(normal(*result.shape, seed=1))
    expected = [result, *torch.autograd.grad(result, tensors, torch.tensor(seed), materialize_grads=True)]

    p, *views = program_with(**inputs)
    y = ours(*views)
    for number, view in enumerate([y, *p.gradients(y, views, seed=seed)]):
        p.output(str(number), view)
    found = scheduler.run(scheduler.compile(p, device), inputs)
    for (name, values), wanted in zip(found.items(), expected, strict=True):
        np.testing.assert_allclose(
            values, wanted.detach().numpy(), rtol=1e-9, atol=1e-9, strict=True, err_msg=name
        )
