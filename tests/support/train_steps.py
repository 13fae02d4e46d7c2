"""`TrainStep` beside the PyTorch loop that it stands for, on the CPU, a card or the emulator."""

import copy
from contextlib import contextmanager

import torch

import pykernels as pk
import scheduler
from scheduler.frontends.training import bindings, plans, state
from scheduler.plan_cache import PlanCache
from tests.emulator import counters
from tests.support.networks import assert_same_state
from tests.support.stock_models import tensors_of


class MirroredBindings(bindings.Bindings):
    """PyTorch cannot use the emulator, so each host tensor has a twin there, which the plans work in."""

    def _bound(self, name, tensor):
        binding, device = super()._bound(name, tensor), self._cache.device
        return binding._replace(array=device.take("test", name, pk.to_device(binding.used), 1, True))

    @contextmanager
    def in_use(self, written):
        device = self._cache.device
        hosts = {name: device.take("test", name, it.used, 1, True) for name, it in self._bindings.items()}
        with super().in_use(written):
            for name, binding in self._bindings.items():
                device.copy(binding.array, hosts[name], 1)
            try:
                yield
            finally:
                for name, binding in self._bindings.items():
                    device.copy(hosts[name], binding.array, 1)


def place_for(device, monkeypatch):
    """PyTorch's device for a model that is to train on that back end."""
    if device.device == "cuda" and counters.is_emulated():
        monkeypatch.setattr(plans, "PlanCache", lambda op, _, options: PlanCache(op, "cuda", options))
        monkeypatch.setattr(state, "Bindings", MirroredBindings)
        return "cpu"
    return device.device


def parameters_in(optimizer):
    return [each for group in optimizer.param_groups for each in group["params"]]


class EagerStep:
    def __init__(self, model, optimizer, max_grad_norm=None, accumulate=1, **ignored):
        self.model, self.optimizer, self.calls = model, optimizer, 0
        self.max_grad_norm, self.accumulate = max_grad_norm, accumulate

    def __call__(self, *args, **kwargs):
        loss = tensors_of(self.model(*args, **kwargs))[0]
        (loss / self.accumulate).backward()
        self.calls += 1
        if self.calls % self.accumulate == 0:
            if self.max_grad_norm:
                torch.nn.utils.clip_grad_norm_(parameters_in(self.optimizer), self.max_grad_norm)
            self.optimizer.step()
            self.model.zero_grad()
        return loss.detach()


class Pair:
    """Calling it steps both, and compares their losses, models and optimizers."""

    def __init__(self, model, optimizer_for, tolerance=1e-9, **options):
        self.models = model, copy.deepcopy(model)
        self.optimizers, self.tolerance = [*map(optimizer_for, self.models)], tolerance
        self.step = scheduler.TrainStep(model, self.optimizers[0], **options)
        self.eager = EagerStep(self.models[1], self.optimizers[1], **options)

    def __call__(self, *args, **kwargs):
        self.assert_close(self.step(*args, **kwargs), self.eager(*args, **kwargs))
        self.assert_alike()

    def assert_alike(self):
        assert_same_state(*self.models, self.tolerance)
        self.assert_close(*(each.state_dict()["state"] for each in self.optimizers))
        self.assert_close(*([each.grad for each in parameters_in(own)] for own in self.optimizers))

    def assert_close(self, ours, theirs):
        torch.testing.assert_close(ours, theirs, rtol=self.tolerance, atol=self.tolerance)

    def change(self, change):
        for model, optimizer in zip(self.models, self.optimizers, strict=True):
            change(model, optimizer)
