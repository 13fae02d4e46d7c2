"""Compares what `torch.compile` makes of a function with what eager PyTorch does."""

import copy

import torch

import scheduler
from tests.support.stock_models import assert_near, tensors_of


def compiled(function, dynamic=None, fullgraph=False, **options):
    options = {"strict": True} | options
    return torch.compile(function, backend="pykernels", dynamic=dynamic, fullgraph=fullgraph, options=options)


def check_model(model, *batches, tolerance=1e-4, has_plans=True, **options):
    """Its results, and in grad mode the gradients of the first and what its buffers then hold."""
    twin, fast = copy.deepcopy(model), compiled(model, **options)
    for inputs in batches:
        with scheduler.record_plans() as plans:
            ours = tensors_of(fast(**copy.deepcopy(inputs)))
        theirs = tensors_of(twin(**copy.deepcopy(inputs)))
        assert plans or not has_plans
        for found, expected in zip(ours, theirs, strict=True):
            assert (found.dtype, found.requires_grad) == (expected.dtype, expected.requires_grad)
            assert found.is_contiguous() == expected.is_contiguous()
            assert_near(found, expected, tolerance, "a result")
        if not theirs[0].requires_grad:
            continue
        seed = torch.randn_like(theirs[0])
        for module, results in ((model, ours), (twin, theirs)):
            module.zero_grad()
            results[0].backward(seed)
        floor = max(each.grad.norm() for each in twin.parameters() if each.grad is not None) / 100
        for (name, found), expected in zip(model.named_parameters(), twin.parameters(), strict=True):
            assert (found.grad is None) == (expected.grad is None), name
            if found.grad is not None:
                assert_near(found.grad, expected.grad, 10 * tolerance, name, floor)
        for (name, found), expected in zip(model.named_buffers(), twin.buffers(), strict=True):
            assert_near(found, expected, tolerance, name, 1e-3)
    return plans
