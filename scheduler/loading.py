"""`scheduler.load`."""

import os

from scheduler.plan import Plan, from_file
from scheduler.storage.files import FilePath, check_path


def load(path: FilePath, device: str = "cpu") -> Plan:
    """The plan that `plan.save` wrote, with the state that it had then, on any device.

    A file that is truncated, damaged, invalid or too new is a `ValueError`.
    """
    check_path("load", path)
    with open(path, "rb") as file:
        return from_file(file, repr(os.fspath(path)), device)
