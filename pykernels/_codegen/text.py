"""A description as Python that people can read, and run."""

from collections.abc import Iterator
from typing import Any

from pykernels._codegen.description import Description, WrittenRow

_TERMS_A_LINE = 8


def as_python(description: Description) -> str:
    numbers, starts, columns, values = (array.tolist() for array in description.looped)
    statements = {row.number: list(_written_out(row)) for row in description.written}
    for row, start, end in zip(numbers, starts, starts[1:], strict=False):
        statements[row] = [f"for k in range({start}, {end}):", f"    y[{row}] += values[k] * x[columns[k]]"]
    tables = [f"columns = {columns}", f"values = [{', '.join(map(_literal, values))}]"] if numbers else []
    body = [
        f"y = [0] * {description.rows}",
        *(line for row in sorted(statements) for line in statements[row]),
    ]
    return "\n".join([*tables, "def spmv(x):", *(f"    {line}" for line in body), "    return y", ""])


def _written_out(row: WrittenRow) -> Iterator[str]:
    terms = [
        f"x[{column}]"
        if factor == 1 and not isinstance(factor, complex)
        else f"{_literal(factor)} * x[{column}]"
        for column, factor in row.terms
    ]
    for first in range(0, len(terms), _TERMS_A_LINE):
        text = " + ".join(terms[first : first + _TERMS_A_LINE]).replace("+ -", "- ")
        yield f"y[{row.number}] {'+=' if first else '='} {text}"


def _literal(number: Any) -> str:
    if isinstance(number, complex):
        return f"complex({_literal(number.real)}, {_literal(number.imag)})"
    return repr(number) if number - number == 0 else f"float('{number}')"
