"""How a call of one of NumPy's functions reaches the function here that adds its commands."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from scheduler.ir import View
from scheduler.ir.views import FUNCTIONS
from scheduler.program.numpy_api.promotion import as_view, dtype_of, stored

_Function = TypeVar("_Function", bound=Callable[..., Any])


def implements(*names: str) -> Callable[[_Function], _Function]:
    """Registers a function under NumPy's names, such as "linalg.norm". Its parameters are NumPy's first ones.

    An array given for a parameter of type `View` becomes a constant. The function leaves `out` alone: its
    result is stored there afterwards.
    """

    def register(function: _Function) -> _Function:
        signature = inspect.signature(function)
        FUNCTIONS.update({f"np.{name}": partial(_call, f"np.{name}", function, signature) for name in names})
        return function

    return register


def _call(
    name: str,
    function: Callable[..., Any],
    signature: inspect.Signature,
    view: View,
    /,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    for keyword in keywords:
        if keyword not in signature.parameters:
            raise TypeError(f"{name} of a view does not take {keyword}=")
    try:
        bound = signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise TypeError(f"{name} of a view takes ({', '.join(signature.parameters)}): {error}") from None
    for parameter, value in bound.arguments.items():
        if signature.parameters[parameter].annotation is View and not isinstance(value, View):
            bound.arguments[parameter] = as_view(name, view, value, dtype_of(name, value))
    result, out = function(*bound.args, **bound.kwargs), bound.arguments.get("out")
    if isinstance(out, View) and out.shape != result.shape:
        raise ValueError(f"{name}: out is {out.shape}, but the result is {result.shape}")
    return stored(name, result, out)


def require(name: str, argument: str, value: object, *allowed: object) -> None:
    if not any(value is each or (isinstance(value, (str, int)) and value == each) for each in allowed):
        raise TypeError(f"np.{name} of a view does not take {argument}={value!r}")
