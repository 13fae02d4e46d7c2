"""A `DeviceArray` that release e0bb0a0 pickled looks for `to_device` here."""

from pykernels._arrays.transfer import to_device

__all__ = ["to_device"]
