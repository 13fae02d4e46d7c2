import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def _new_graphs(monkeypatch):
    """Dynamo gives up on a function after a few graphs, and would then run it with no back end."""
    # pytest gives every logger a handler, and with one Dynamo writes out all that it traces.
    monkeypatch.setattr(torch._logging._internal, "trace_log", logging.Logger("unused"))
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch._dynamo.config.patch(recompile_limit=64):
        yield
