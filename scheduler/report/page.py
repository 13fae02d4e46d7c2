"""Joins the template, its style, its scripts and a plan's contents into one file."""

import json
from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from string import Template

from scheduler.planner import Compiled
from scheduler.report.contents import Json, contents
from scheduler.report.explanation import explain

_SCRIPTS = (
    "text",
    "plan",
    "axis",
    "paint",
    "chart",
    "details",
    "table",
    "lists",
    "search",
    "summary",
    "main",
)


def report_page(compiled: Compiled, device: str) -> str:
    return page_of(contents(compiled, device) | {"explanation": explain(compiled)})


def page_of(plan: Json) -> str:
    style, script = _asset("page.css"), "\n".join(['"use strict";', *(_asset(f"{n}.js") for n in _SCRIPTS)])
    # The user's names reach the page only here. With no "<" they cannot end the element, and as ASCII
    # escapes even lone surrogates can be encoded.
    data = json.dumps(plan, separators=(",", ":")).replace("<", "\\u003c")
    policy = f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}"
    return Template(_asset("page.html")).substitute(policy=policy, style=style, data=data, script=script)


def _asset(name: str) -> str:
    return (files("scheduler.report") / "assets" / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
