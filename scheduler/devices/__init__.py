"""Where a plan lives. All that differs between the CPU and a GPU is behind `Device`."""

from pykernels._internal import context_for
from scheduler.devices.base import Device
from scheduler.devices.cpu import Cpu
from scheduler.devices.gpu import Gpu


def open_device(op: str, name: object) -> Device:
    context = context_for(op, name)
    return Cpu() if context is None else Gpu(context)
