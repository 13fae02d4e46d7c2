from pathlib import Path

import pytest

REPORT = pytest.StashKey[list[str]]()


def pytest_addoption(parser):
    parser.addoption("--matrices", type=Path, help="a folder of Matrix Market files to add to the spmv gate")
    parser.addoption("--kaldi", type=Path, help="a folder of Kaldi computations, as JSON, for their gate")
    parser.addoption("--packing", type=Path, help="a folder of NAME.CAPACITY.csv files for the packing gates")


def pytest_configure(config):
    config.stash[REPORT] = []
    config.addinivalue_line("filterwarnings", "ignore:Sparse CSR tensor support is in beta")
    config.addinivalue_line("filterwarnings", "always:pykernels is using slower kernels")


def pytest_terminal_summary(terminalreporter, config):
    for line in config.stash[REPORT]:
        terminalreporter.write_line(line)


@pytest.fixture(scope="session")
def small(pytestconfig):
    """With --benchmark-disable each case is shrunk and checked, but not timed."""
    return pytestconfig.getoption("benchmark_disable")


@pytest.fixture(scope="session")
def report(pytestconfig):
    """Lines to print at the end."""
    return pytestconfig.stash[REPORT]
