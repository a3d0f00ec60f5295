"""Chooses the back ends that tests with a `backend` argument run on."""

import gc
import os
import sys

# Two workers share the cores, so idle threads must not spin. OpenMP reads this when it is loaded.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
from hypothesis import HealthCheck, settings

from normkit._arrays.host import HOST
from normkit._calls import steps
from normkit._dispatch import HOST_CALLS
from tests.contract.backends import BACKENDS

pytest.register_assert_rewrite("tests.reference", "tests.contract.cases")

# An example may have to compile a kernel, so none has a deadline.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=list(BACKENDS),
        help="run the contract suite on this back end; repeat for several",
    )
    parser.addoption(
        "--huge", action="store_true", help="run the tests that are slow or need 10 GB"
    )
    parser.addoption(
        "--tally", action="store_true", help="take the kernels that tally for small arrays too"
    )


def pytest_configure(config):
    if config.getoption("tally"):
        steps.LEAST_TALLIED = 0
    config.addinivalue_line("markers", "large: has arrays too large for an emulated GPU")
    config.addinivalue_line("markers", "smoke: the few contract tests that reach every kernel")
    config.addinivalue_line("markers", "exhaustive: a combination that runs only with --huge")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("huge"):
        items[:] = [item for item in items if item.get_closest_marker("exhaustive") is None]
    # Compiling makes much garbage, and each collection would go through all that is imported.
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    names = metafunc.config.getoption("backend")
    if names is None:
        smoke = metafunc.definition.get_closest_marker("smoke") is not None
        names = [name for name, kind in BACKENDS.items() if kind.runs_by_default(smoke)]
    choices = [pytest.param(name, marks=BACKENDS[name].marks) for name in names]
    metafunc.parametrize("backend", choices, indirect=True)


@pytest.fixture(autouse=True)
def _sizes_have_not_varied():
    """Or earlier tests would decide whether a test's shapes get plans of their own."""
    for memo in (HOST_CALLS, getattr(sys.modules.get("normkit.torch._route"), "CALLS", HOST_CALLS)):
        while memo._misses:
            memo.programs.pop(memo._misses.popitem()[0], None)


@pytest.fixture
def fresh_plans():
    """Calls on NumPy arrays are planned anew in the test, after it, and after it calls this."""

    def forget():
        HOST.prepared.clear()
        HOST_CALLS.programs.clear()

    forget()
    yield forget
    forget()


@pytest.fixture
def backend(request):
    with BACKENDS[request.param]().running(request.node) as running:
        yield running
