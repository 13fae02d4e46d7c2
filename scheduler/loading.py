"""`scheduler.load`."""

import os

from scheduler.plan import Plan, from_file, shared_executor
from scheduler.storage.files import FilePath, check_path


def load(path: FilePath, device: str = "cpu", share_state: Plan | None = None) -> Plan:
    """The plan that `plan.save` wrote, with the state that it had then, on any device.

    `share_state` is a plan whose state of the same names is used in place of the file's, as in `compile`.
    A file that is truncated, damaged, invalid or too new is a `ValueError`.
    """
    check_path("load", path)
    shared = shared_executor("load", share_state)
    with open(path, "rb") as file:
        return from_file(file, repr(os.fspath(path)), device, shared)
