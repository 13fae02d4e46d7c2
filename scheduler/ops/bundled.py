"""A bundle: independent staged commands, its *jobs*, that share one launch. Only `bundle` makes these.

A job's views have no axis of one element, so that a vector joins the same vector shaped for broadcasting.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from pykernels._internal import bundle_ptx, dataflow, wide_type
from scheduler.ir import Buffer, Command, Op, View
from scheduler.ir.geometry import Reshape, Shape
from scheduler.ir.op import register
from scheduler.ops.checks import made_by_compile
from scheduler.ops.staged import Builder, loop_nest, members_of, staged, staged_sum

# A block goes through these in four turns. A longer sum is cut into such parts, which a second job adds.
_TERMS_A_BLOCK = 4096


def as_jobs(command: Command) -> list[Command]:
    """For one that is staged, or can be, or is a sum. Each job needs the one before it."""
    if beta := command.beta:  # Sums that add onto one number would each wait for the one before.
        out = command.out
        own = View(Buffer(f"{out.buffer.name}'", out.shape, wide_type(out.dtype), scope=command.scope))
        adding = command.replacement("add", (own, out), out, {"alpha": beta})
        return [*as_jobs(command.with_result(0, own, 0)), *as_jobs(adding)]
    if not command.staging:
        command = staged(command) if command.row.algebra.expression else staged_sum(command)
    job = _squeezed(command)
    assert job.staging is not None
    parts = -(-size_of(job) // _TERMS_A_BLOCK)
    if job.staging.summed is None or parts == 1:
        return [job]
    *stored, total = job.outs
    partial = View(Buffer(f"{total.buffer.name}'", (parts,), dataflow.FLOAT64, scope=job.scope))
    ending = job.replacement("sum", (partial,), total, {"axis": (0,), "alpha": job.staging.factor})
    first = _job(job, job.inputs, [*stored, partial], job.staging._replace(factor=1), members_of(job))
    return [first, *as_jobs(ending)]


def size_of(job: Command) -> int:
    assert job.staging is not None
    return job.staging.size


def sums_of(job: Command) -> tuple[View, ...]:
    assert job.staging is not None
    return job.outs[len(job.staging.stored) :]


def _squeezed(command: Command) -> Command:
    assert command.staging is not None
    shape, stored = command.staging.shape, len(command.staging.stored)

    def kept(own: Shape) -> Shape:
        aligned = (1,) * (len(shape) - len(own)) + own
        return tuple(each for each, size in zip(aligned, shape, strict=True) if size != 1)

    inputs, outs = (
        [view.then(Reshape(kept(view.shape))) for view in views]
        for views in (command.inputs, command.outs[:stored])
    )
    staging = command.staging._replace(shape=kept(shape))
    return _job(command, inputs, [*outs, *sums_of(command)], staging, members_of(command))


def _job(
    like: Command,
    inputs: Sequence[View],
    outs: Sequence[View],
    staging: dataflow.Staging,
    members: Sequence[Command],
) -> Command:
    command = like.replacement("staged", tuple(inputs), outs[0], {"members": tuple(members)})
    return replace(command, other_outs=tuple(outs[1:]), staging=staging)


def chained(jobs: Sequence[Command], is_seen: Callable[[View], bool]) -> Command:
    """One job that runs these in turn at each index. One of them may have a sum."""
    builder, sums, summed, factor = Builder(()), list[View](), None, 1.0
    for job in jobs:
        assert job.staging is not None
        values, shape = builder.splice(job), job.staging.shape
        if job.staging.summed is not None:
            sums, summed, factor = [*sums_of(job)], values[job.staging.summed], job.staging.factor
    builder.stored = [pair for pair in builder.stored if is_seen(pair[0])]
    staging = builder.staging(shape)._replace(summed=summed, factor=factor)
    outs, members = [out for out, _ in builder.stored], [each for job in jobs for each in members_of(job)]
    return _job(jobs[0], builder.inputs, [*outs, *sums], staging, members)


def bundled(jobs: Sequence[Command]) -> Command:
    """Its inputs are those of each job in turn, and so are its results."""
    inputs, outs = ([view for job in jobs for view in getattr(job, side)] for side in ("inputs", "outs"))
    command = jobs[0].replacement("bundle", tuple(inputs), outs[0], {"jobs": tuple(jobs)})
    is_one_layer = all(job.name == command.name for job in jobs)
    return replace(command, other_outs=tuple(outs[1:]), name=command.name if is_one_layer else None)


def jobs_of(command: Command) -> Sequence[Command]:
    """Empty unless it is a bundle."""
    jobs: Sequence[Command] = command.attributes.get("jobs", ())
    return jobs


def loop_nests(bundle: Command) -> list[bundle_ptx.Job]:
    found, first_input, first_out = [], 0, len(bundle.inputs)
    for job in jobs_of(bundle):
        inputs, outs = (
            range(first_input, first_input + len(job.inputs)),
            range(first_out, first_out + len(job.outs)),
        )
        parts = sum(view.size for view in sums_of(job))
        found.append(bundle_ptx.Job(*loop_nest(job), parts, [*inputs, *outs]))
        first_input, first_out = inputs.stop, outs.stop
    return found


def _formula(command: Command) -> str:
    return " | ".join(job.row.formula(job) for job in jobs_of(command) if job.row.formula)


def _cost(command: Command) -> int:
    return sum(job.row.cost(job) for job in jobs_of(command))


register(Op("bundle", None, made_by_compile, None, None, None, _cost, formula=_formula))
