from importlib.util import find_spec

import pytest

if find_spec("jax"):
    import jax

    jax.config.update("jax_num_cpu_devices", 4)  # for sharding; it must precede any array


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield
