import pytest
import torch

from scheduler.frontends.tracing import tracer
from tests.support.train_steps import place_for


@pytest.fixture
def place(device, monkeypatch):
    return place_for(device, monkeypatch)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def plain_traces(monkeypatch):
    """For a test of one shape, since a trace with symbolic sizes takes longer."""
    monkeypatch.setattr(tracer, "_MOST_UNUSED", 0)
