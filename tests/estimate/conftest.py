import pytest

from tests.emulator import counters
from tests.support import gpu


@pytest.fixture
def emulated_h100():
    if not counters.is_emulated() or gpu.architecture() != 90:
        pytest.skip("needs tests/emulator/run --arch sm_90")
    gpu.context().prefer_kernel("", True)
