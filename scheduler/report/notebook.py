"""What a notebook shows of a plan: its page in a frame, or a table where the page cannot be shown."""

from html import escape

from scheduler.planner import Compiled
from scheduler.report.contents import contents
from scheduler.report.page import page_of
from scheduler.report.totals import KINDS, totals_of
from scheduler.report.values import holders_of

# A notebook's file keeps each cell's output. A training step of GPT-2 fits.
_MOST_BYTES = 2_000_000
_LEAST_BYTES_A_COMMAND = 200  # So a plan with very many is not made into a page at all.
_TOO_LARGE = "Its page is too large for a notebook. <code>plan.report(path)</code> writes it to a file."


def notebook_html(compiled: Compiled, device: str, title: str) -> str:
    """The table is also for viewers that take frames out, as Jupyter does in an untrusted notebook."""
    heading, table = f"<code>{escape(title)}</code>", _table(compiled)
    if frame := _frame(compiled, device):
        return f"<details><summary>{heading}</summary>{table}</details>{frame}"
    return f"<p>{heading}</p>{table}<p>{_TOO_LARGE}</p>"


def _table(compiled: Compiled) -> str:
    by_kind = totals_of(compiled, holders_of(compiled)).by_kind
    rows = [*((KINDS[kind][0], nbytes) for kind, nbytes in by_kind.items()), ("Total", sum(by_kind.values()))]
    cells = "".join(f"<tr><th>{title}</th><td>{nbytes:,} bytes</td></tr>" for title, nbytes in rows)
    return f"<table>{cells}</table>"


def _frame(compiled: Compiled, device: str) -> str | None:
    """Its sandbox keeps the page from the notebook's own document. The text of `explain()` is left out."""
    if len(compiled.listing.commands) * _LEAST_BYTES_A_COMMAND > _MOST_BYTES:
        return None
    # Between single quotes, since JSON is full of double ones.
    page = escape(page_of(contents(compiled, device)), quote=False).replace("'", "&#39;")
    look = 'title="Memory plan" width="100%" height="900" style="border: 0"'
    frame = f"<iframe {look} sandbox=\"allow-scripts\" srcdoc='{page}'></iframe>"
    return frame if len(frame) <= _MOST_BYTES else None
