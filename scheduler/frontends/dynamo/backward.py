"""Makes the pieces of a backward pass into nodes of autograd's graph.

Each piece is a node of its own. So autograd frees its saved values, and hands on its gradients, as soon as it
has run. An empty tensor links each node to the next, and the values between them pass through a dict.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from scheduler.frontends.dynamo.settings import OP
from scheduler.frontends.dynamo.tensors import Layout, Runner
from scheduler.planner.cutting import Piece


class BackwardPiece:
    def __init__(
        self,
        piece: Piece,
        saved: Mapping[str, Layout],
        gradients: Mapping[str, int],
        finished: Sequence[str],
        runner_for: Callable[[Piece, frozenset[str]], Runner],
    ) -> None:
        """`gradients` are those that it completes, and `finished` the values that no later piece needs."""
        self.piece, self.saved, self.gradients, self._finished = piece, saved, gradients, finished
        self._runner_for, self._runners = runner_for, dict[frozenset[str], Runner]()

    def run(self, passed: dict[str, Any], saved: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
        """In `passed`, None stands for zeros. A hook may have given a saved value other strides."""
        values = passed | {
            name: each.holding(t) for (name, each), t in zip(self.saved.items(), saved, strict=True)
        }
        zeros = frozenset(name for name in self.piece.inputs if values[name] is None)
        if zeros not in self._runners:
            self._runners[zeros] = self._runner_for(self.piece, zeros)
        passed |= dict.fromkeys(self.piece.outputs.keys() - self.piece.updated(zeros)) | self._runners[
            zeros
        ].run(values)
        gradients = [passed[name] for name in self.gradients]
        for name in self._finished:
            del passed[name]
        return gradients


def backward_pieces(
    pieces: Sequence[Piece],
    layouts: Mapping[str, Layout],
    gradients: Mapping[str, int],
    runner_for: Callable[[Piece, frozenset[str]], Runner],
) -> list[BackwardPiece]:
    """`layouts` has all that exists once the forward plan has run."""
    last_writers = {name: each for each in pieces for name in each.outputs}
    last_users = {name: each for each in pieces for name in (*each.inputs, *each.outputs)}
    passed, found = set[str](), []
    for piece in pieces:
        saved = {name: layouts[name] for name in piece.inputs if name in layouts and name not in passed}
        completed = {name: place for name, place in gradients.items() if last_writers[name] is piece}
        passed.update(piece.inputs.keys() - saved, piece.outputs)
        finished = [name for name in passed if last_users[name] is piece]
        found.append(BackwardPiece(piece, saved, completed, finished, runner_for))
    return found


def with_gradients(
    pieces: Sequence[BackwardPiece],
    inputs: Sequence[Any],
    saved: Mapping[str, torch.Tensor],
    results: Sequence[torch.Tensor],
    seeds: Mapping[str, Layout],
) -> Sequence[torch.Tensor]:
    """Gives `results`, now a part of autograd's graph."""
    passed: dict[str, Any] = {}
    link = None
    for piece in reversed(pieces):
        kept, sources = (
            [*map(saved.__getitem__, piece.saved)],
            map(inputs.__getitem__, piece.gradients.values()),
        )
        if piece is pieces[0]:
            return CompiledPiece.apply((piece, passed, seeds, kept, results), link, *sources)  # type: ignore[no-any-return]
        (link,) = CompiledPiece.apply(
            (piece, passed, {}, kept, [torch.empty(0, device=results[0].device)]), link, *sources
        )
    raise AssertionError("a backward pass has a piece")


def _is_batched(seed: torch.Tensor) -> bool:
    functorch = torch._C._functorch
    return bool(functorch.is_legacy_batchedtensor(seed) or functorch.is_batchedtensor(seed))


class CompiledPiece(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, details: tuple[Any, ...], *linked: Any) -> tuple[torch.Tensor, ...]:
        """The forward plan has run already."""
        context.piece, context.passed, context.seeds, saved, results = details
        context.save_for_backward(*saved)
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(context: Any, *given: Any) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{OP}: pykernels cannot give a gradient of a gradient, which create_graph=True asks for; "
                "leave that part of the model uncompiled"
            )
        if any(each is not None and _is_batched(each) for each in given):
            raise RuntimeError(
                f"{OP}: pykernels cannot take a batch of gradients, as is_grads_batched=True, vectorize=True "
                "and vmap give it; run one backward pass for each, with retain_graph=True"
            )
        for (name, layout), seed in zip(context.seeds.items(), given, strict=False):
            context.passed[name] = None if seed is None else layout.holding(seed)
        return None, None, *context.piece.run(context.passed, context.saved_tensors)
