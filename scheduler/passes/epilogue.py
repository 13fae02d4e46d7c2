"""What a product's epilogue can take over from the elementwise command that reads it."""

from dataclasses import replace

from scheduler.ir import Command, View
from scheduler.ir.geometry import Reshape
from scheduler.ir.regions import is_same, overlaps, steps_between
from scheduler.ops.checks import fits_epilogue


def with_epilogue(product: Command, reader: Command, read: View, adds_residuals: bool) -> Command | None:
    """The product, changed to leave in its own `out` what `reader` makes of it through the view `read`."""
    if read.size != product.out.size:
        return None
    if reader.out.dtype != read.dtype:
        return _converted(product, reader, read)
    row = reader.row
    if row.algebra.scaling and (scaling := row.algebra.scaling(reader)):
        return _scaled(product, scaling[1]) if is_same(scaling[0], read) else None
    if product.attributes.get("activation"):
        return None
    if row.algebra.activation and product.row.epilogue.takes_activation:
        return product.with_attributes(activation=row.algebra.activation)
    steps = steps_between(product.out, read) or ()
    if row.algebra.factors and len(reader.inputs) == 2 and all(isinstance(step, Reshape) for step in steps):
        return _summed(product, reader, read, adds_residuals)
    return None


def _converted(product: Command, reader: Command, read: View) -> Command | None:
    """What beta scales must have the result's type."""
    with_conversion = product.row.epilogue.with_conversion
    if not with_conversion or product.beta or product.residual or reader.out.size != read.size:
        return None
    return with_conversion(product, reader)


def _scaled(product: Command, factor: complex) -> Command | None:
    if factor == 1:
        return product
    if product.has_bias or product.attributes.get("activation"):
        return None
    weights = {"alpha": product.alpha, "beta": product.beta, "residual": product.residual_factor}
    scaled = {key: factor * weight for key, weight in weights.items() if weight}
    if not all(fits_epilogue(value, product.out.dtype) for value in (factor, *scaled.values())):
        return None
    residual_factor = scaled.pop("residual", 0)
    return replace(product.with_attributes(**scaled), residual_factor=residual_factor)


def _summed(product: Command, sum_: Command, read: View, adds_residuals: bool) -> Command | None:
    assert sum_.row.algebra.factors is not None
    terms = list(zip(sum_.inputs, sum_.row.algebra.factors(sum_), strict=True))
    (_, own_factor), (term, factor) = terms if overlaps(terms[0][0], product.out) else terms[::-1]
    scaled = None if overlaps(term, product.out) or not term.placement else _scaled(product, own_factor)
    if scaled is None:
        return None
    along_rows = read.shape[-1:] == product.out.shape[-1:] == term.shape[-1:] == (term.size,)
    biased = (
        _biased(scaled, term) if factor == 1 and (along_rows or read.shape == product.out.shape) else None
    )
    return biased or (_with_residual(scaled, term, factor) if adds_residuals else None)


def _biased(product: Command, bias: View) -> Command | None:
    epilogue = product.row.epilogue
    if epilogue.with_bias is None or product.has_bias:
        return None
    biased = epilogue.with_bias(product.with_inputs(product.inputs[: epilogue.bias_at]), bias)
    if biased is None or not biased.inputs[-1].placement:
        return None
    return biased.with_inputs((*biased.inputs, *product.residual))


def _with_residual(product: Command, term: View, factor: complex) -> Command | None:
    is_free = product.row.epilogue.takes_residual and not product.beta and not product.residual
    if not is_free or term.size != product.out.size:
        return None
    term = term.reshape(product.out.shape)
    if not fits_epilogue(factor, term.dtype) or not term.placement:
        return None
    return replace(product, inputs=(*product.inputs, term), residual_factor=factor)
