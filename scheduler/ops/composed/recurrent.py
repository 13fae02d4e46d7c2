"""One step of PyTorch's recurrent layers, with its weights' shapes and its order of gates.

With `w_ih=None`, `x` is already `x @ w_ih.T + b_ih`, which one product can give for a whole sequence.
"""

from scheduler.ir import View, emit


def rnn_cell(
    x: View,
    h: View,
    w_ih: View | None,
    w_hh: View,
    b_ih: View | None = None,
    b_hh: View | None = None,
    activation: str = "tanh",
) -> View:
    if activation not in ("tanh", "relu"):
        raise ValueError(f"rnn_cell: activation is {activation!r}, but must be 'tanh' or 'relu'")
    from_x, from_h = _projections("rnn_cell", h.shape[-1:], 1, x, h, w_ih, w_hh, b_ih, b_hh)
    return emit(activation, from_x + from_h)


def gru_cell(
    x: View, h: View, w_ih: View | None, w_hh: View, b_ih: View | None = None, b_hh: View | None = None
) -> View:
    p = h.program
    from_x, from_h = _projections("gru_cell", h.shape[-1:], 3, x, h, w_ih, w_hh, b_ih, b_hh)
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = _gates(from_x, 3), _gates(from_h, 3)
    new = p.tanh(x_new + p.sigmoid(x_reset + h_reset) * h_new)
    return new + p.sigmoid(x_update + h_update) * (h - new)


def lstm_cell(
    x: View,
    h: View,
    c: View,
    w_ih: View | None,
    w_hh: View,
    b_ih: View | None = None,
    b_hh: View | None = None,
) -> tuple[View, View]:
    """Gives the next `h` and `c`. The `h` that it is given may be a projection, of another size than `c`."""
    p = h.program
    if c.ndim != h.ndim or c.shape[:-1] != h.shape[:-1]:
        raise ValueError(f"lstm_cell: h is {h.shape} and c is {c.shape}, but they must have the same batch")
    from_x, from_h = _projections("lstm_cell", c.shape[-1:], 4, x, h, w_ih, w_hh, b_ih, b_hh)
    admit, forget, new, show = _gates(from_x + from_h, 4)
    c = p.sigmoid(forget) * c + p.sigmoid(admit) * p.tanh(new)
    return p.sigmoid(show) * p.tanh(c), c


def _projections(
    op: str,
    hidden: tuple[int, ...],
    gates: int,
    x: View,
    h: View,
    w_ih: View | None,
    w_hh: View,
    b_ih: View | None,
    b_hh: View | None,
) -> tuple[View, View]:
    if not x.ndim or not h.ndim or x.shape[:-1] != h.shape[:-1]:
        raise ValueError(
            f"{op}: x is {x.shape} and h is {h.shape}, but they may differ only in their last size"
        )
    rows = gates * hidden[0]
    wanted = {"w_ih": (rows, x.shape[-1]), "w_hh": (rows, h.shape[-1]), "b_ih": (rows,), "b_hh": (rows,)}
    for (name, shape), given in zip(wanted.items(), (w_ih, w_hh, b_ih, b_hh), strict=True):
        if given is not None and given.shape != shape:
            raise ValueError(f"{op}: {name} is {given.shape}, but must be {shape}")
    p = h.program
    return x if w_ih is None else p.matmul(x, w_ih.T, bias=b_ih), p.matmul(h, w_hh.T, bias=b_hh)


def _gates(joined: View, count: int) -> list[View]:
    size = joined.shape[-1] // count
    return [joined[..., gate * size : (gate + 1) * size] for gate in range(count)]
