"""Lets `torch.compile` find the back end in a checkout that is not installed, and so has no entry point."""

import sys
from typing import Any

_REGISTRY = "torch._dynamo.backends.registry"


def register() -> None:
    """PyTorch is not imported for this. If its registry is not there yet, the entry is added once it is."""
    if not _add_entry():
        sys.meta_path.insert(0, _Watcher())


def _add_entry() -> bool:
    backends = getattr(sys.modules.get(_REGISTRY), "_BACKENDS", None)
    if backends is not None and "pykernels" not in backends:
        from importlib.metadata import EntryPoint

        entry = "pykernels", "scheduler.frontends.dynamo:backend", "torch_dynamo_backends"
        backends["pykernels"] = EntryPoint(*entry)
    return backends is not None


class _Watcher:
    """It finds no module. The registry imports PyTorch's own back ends before it first looks up a name."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name.startswith("torch._dynamo.backends."):
            _add_entry()
