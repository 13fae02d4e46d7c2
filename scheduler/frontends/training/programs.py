"""The programs of a step: the whole of it, or a batch's gradients and the update apart."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pykernels._internal import wide_type
from scheduler.frontends.graph import Graph
from scheduler.frontends.optimizers import Update, UpdateState
from scheduler.frontends.steps import forward_pass, gradients_of
from scheduler.frontends.training.gradients import Gradients, gradient_name
from scheduler.frontends.training.optimizer_state import OptimizerState
from scheduler.frontends.training.recipe import Recipe
from scheduler.frontends.translation import external_state
from scheduler.ir import View, as_type
from scheduler.program import Program, editor_of


def whole_step(graph: Graph, recipe: Recipe, optimizer: OptimizerState) -> Program:
    forward, trained = (
        forward_pass(graph, is_external=True),
        {each.name: each.tensor for each in graph.trained},
    )
    update = _update(forward.p, recipe, optimizer.declare(forward.p, trained), trained, forward.state)
    found = _clipped(forward.p, gradients_of(forward, graph.trained), recipe.max_grad_norm)
    update.add_commands(dict(zip(map(id, trained.values()), found, strict=True)))
    forward.store_buffers()
    return forward.p


def gradients_part(
    graph: Graph, recipe: Recipe, optimizer: OptimizerState | None, sums: Gradients
) -> Program:
    """It adds a batch's share of the mean. It declares the moments too, so that a budget counts them."""
    forward = forward_pass(graph, is_external=True)
    slots = {name: external_state(forward.p, name, tensor) for name, tensor in sums.tensors.items()}
    if optimizer:
        optimizer.declare(forward.p, {each.name: each.tensor for each in graph.trained})
    found = gradients_of(forward, graph.trained, 1 / recipe.batches_an_update)
    for source, gradient in zip(graph.trained, found, strict=True):
        slots[gradient_name(source.name)] += gradient
    forward.store_buffers()
    return forward.p


def update_part(recipe: Recipe, optimizer: OptimizerState, sums: Gradients, names: Sequence[str]) -> Program:
    p, trained = Program(), {name: sums.parameters[name] for name in names}
    weights = {name: external_state(p, name, tensor) for name, tensor in trained.items()}
    slots = [external_state(p, name, sums.tensors[name]) for name in map(gradient_name, names)]
    update = _update(p, recipe, optimizer.declare(p, trained), trained, weights)
    update.add_commands(
        dict(zip(map(id, trained.values()), _clipped(p, slots, recipe.max_grad_norm), strict=True))
    )
    return p


def _update(
    p: Program,
    recipe: Recipe,
    state: UpdateState,
    trained: Mapping[str, torch.Tensor],
    views: Mapping[str, View],
) -> Update:
    editor_of(p).phase = "update"
    return Update(p, recipe.optimizer, {id(each): views[name] for name, each in trained.items()}, state)


def _clipped(p: Program, gradients: Sequence[View], max_norm: float | None) -> Sequence[View]:
    """As `torch.nn.utils.clip_grad_norm_` gives them."""
    if max_norm is None:
        return gradients
    wide = [as_type(each, wide_type(each.dtype)) for each in gradients]
    dtype = np.result_type(*(each.dtype for each in wide))
    first, *others = (as_type(p.sum(each * each), dtype) for each in wide)
    factor: Any = np.minimum(max_norm / (p.sqrt(sum(others, first)) + 1e-6), 1)
    # Widened again, so that no wide copy has to wait for the norm.
    return [
        as_type(each, wide_type(each.dtype)) * as_type(factor, wide_type(each.dtype)) for each in gradients
    ]
