"""Traces a module with `torch.export`, which runs it on tensors that have no values, and flattens that."""

import traceback
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor

from scheduler.frontends.graph import Node, Source
from scheduler.frontends.refusals import first_line, own_line
from scheduler.frontends.tracing.arguments import Arguments, NoSuchField
from scheduler.frontends.tracing.calling import Findings, Untraceable, Wrapper, named_tensors
from scheduler.frontends.tracing.flattening import flattened, own_name
from scheduler.frontends.tracing.reachable import keeping_plain_tensors
from scheduler.frontends.tracing.symbols import free_axes

_UNTRACED = "Instead of .data use .detach(). Gradients that forward takes itself cannot be imported."
_READS_VALUES = "Python code needs a tensor's value, as in `if x.sum() > 0` or BatchNorm(momentum=None)."


class Trace(NamedTuple):
    """Its calls may write in place. Those of a second call of the module follow those of the first."""

    findings: Findings
    sources: dict[Node, Source]
    next_inputs: list[Node]
    calls: list[Node]
    outputs: list[Node]
    arrays: set[str]  # The sources that look at the memory of the module's NumPy arrays.


def trace(
    module: torch.nn.Module,
    arguments: Arguments,
    optimized: Collection[str] | None,
    may_repeat: bool = True,
    is_symbolic: bool = False,
) -> Trace:
    """With `is_symbolic`, the inputs' sizes are symbols where PyTorch can leave them so."""
    findings, examples = Findings(module, arguments, optimized, may_repeat, is_symbolic), arguments.examples
    attributes = [(vars(each), dict(vars(each))) for each in module.modules()]
    try:
        with keeping_plain_tensors(module):
            exported = _export(Wrapper(module, findings), [*examples.values()])
        return _flattened(exported, module, findings)
    except NoSuchField as error:
        raise ValueError(*error.args) from None
    except Untraceable as error:
        failure = error.__cause__ or error
        frames = traceback.extract_tb(failure.__traceback__)
        line = own_line((each.filename, each.lineno) for each in frames if each.filename.endswith(".py"))
    except Exception as error:
        failure, line = error, ""
    finally:
        for own, before in attributes:  # Export leaves copies of their lists and dicts.
            own.update(before)
        if findings.before:
            findings.before.restore(arrays=True)
    if is_symbolic:  # A plain trace is the next thing to try.
        raise ValueError("PyTorch could not trace the module with symbolic sizes") from failure
    if findings.is_repeating:
        return trace(module, arguments, optimized, may_repeat=False)
    if not all(each.is_contiguous() for each in examples.values()):  # The plan's inputs may well be.
        examples = {name: each.contiguous() for name, each in examples.items()}
        return trace(module, replace(arguments, examples=examples), optimized)
    cause = first_line(failure)
    cause = f"it makes a tensor that tracing does not see. {_UNTRACED}" if "fake tensor" in cause else cause
    if type(failure).__name__ == "GuardOnDataDependentSymNode":
        cause = f"{_READS_VALUES} {cause}"
    raise ValueError(
        f"from_torch: PyTorch could not trace the module on the inputs {list(examples)}: "
        f"{type(failure).__name__}: {cause}" + f" (at {line})" * bool(line)
    ) from failure


def _export(wrapper: Wrapper, examples: list[torch.Tensor]) -> Any:
    held, twins = _like([each.tensor for each in wrapper.findings.held]), _like(examples)
    free = None
    if wrapper.findings.is_symbolic:
        free = free_axes(examples), [None] * len(held), [None] * len(twins) + free_axes(examples)
        # Export marks the free axes on the tensors, and leaves the marks there if it fails.
        examples, twins = _like(examples), twins + _like(examples)
    with torch.enable_grad(), torch.random.fork_rng(devices=[]):
        torch.rand((), device="cpu")  # No seed gives the state that this leaves.
        state = torch.get_rng_state()
        exported = torch.export.export(wrapper, (examples, held, twins), dynamic_shapes=free, strict=False)
        if not torch.equal(state, torch.get_rng_state()):
            wrapper.findings.graph.warnings.append(
                "forward seeds PyTorch's generator, but a plan draws new numbers on each run; "
                "keep fixed noise in a buffer"
            )
    return exported


def _like(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in tensors]


def _flattened(exported: Any, module: torch.nn.Module, findings: Findings) -> Trace:
    """Tied tensors share one node, under their first name."""
    flat = Trace(findings, {}, [], [], [], set())
    registered = {source.name: source for source in named_tensors(module)}
    firsts = {id(source.tensor): source for source in reversed(registered.values())}
    inputs = (Source("input", *each) for each in findings.arguments.examples.items())
    given, nodes, operands = iter([*inputs, *findings.held]), dict[int, Node](), []
    for spec, placeholder in zip(exported.graph_signature.input_specs, exported.graph.nodes, strict=False):
        node = Node("source", example=placeholder.meta["val"])
        if spec.kind.name != "USER_INPUT":
            known = registered.get(own_name(spec.target))
            tensor = known.tensor if known else exported.constants[spec.target]
            node = nodes.setdefault(id(tensor), node)
            flat.sources[node] = firsts.get(id(tensor)) or _unregistered(tensor, spec.target, flat)
        elif source := next(given, None):
            flat.sources[node] = source
        else:
            flat.next_inputs.append(node)
        operands.append(node)
    attributes = {node for node, each in flat.sources.items() if each.kind == "attribute"}
    calls, outputs = flattened(exported.graph_module, operands, attributes)
    return flat._replace(next_inputs=findings.chosen(flat.next_inputs), calls=calls, outputs=outputs)


def _unregistered(tensor: torch.Tensor, name: str, flat: Trace) -> Source:
    if isinstance(tensor, FakeTensor):
        raise RuntimeError("there is a fake tensor among the constants")  # Newer versions say so themselves.
    assert flat.findings.before is not None
    paths = flat.findings.before.paths
    if id(tensor) in paths:
        return Source("attribute", paths[id(tensor)], tensor)
    for array in flat.findings.before.arrays if tensor.layout == torch.strided else ():
        if 0 <= tensor.data_ptr() - array.ctypes.data < array.nbytes:
            flat.arrays.add(paths[id(array)])
            return Source("attribute", paths[id(array)], tensor.clone())  # It is about to be put back.
    return Source("literal", own_name(name), tensor)
