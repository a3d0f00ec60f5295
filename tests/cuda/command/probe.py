"""Prints every version, and then makes one real call, as tests skip where that cannot work."""

import shutil

import numpy as np

import normkit as nk
from tests.cuda.command import machine
from tests.reference import assert_within_bounds, reference


def main():
    facts = machine.describe()
    facts |= facts.pop("versions")
    facts |= {
        f"lib{name}": machine.attempt(machine.library, name) for name in ("nvvm", "nvJitLink")
    }
    facts |= {"compute-sanitizer": shutil.which("compute-sanitizer"), "normkit": nk.__path__[0]}
    for name, fact in facts.items():
        print(f"{name:18}{fact}")

    x = np.random.default_rng(0).normal(100, 2, (8, 768)).astype(np.float32)
    assert_within_bounds(reference("layer_norm", x), y=nk.layer_norm(x, backend="cuda"))
    print("A layer norm on the GPU is within its error bound.")


if __name__ == "__main__":
    main()
