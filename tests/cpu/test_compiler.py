"""The quick compiler leans on Numba's internals, and would fall back unnoticed if they moved."""

import numba

from normkit._cpu.simd import compile as compiling


def test_it_takes_the_place_of_numbas_function_passes(monkeypatch):
    replaced = []
    ours = compiling._OptimizedOnce._optimize_functions

    def recorded(library, module):
        replaced.append(module.name)
        ours(library, module)

    monkeypatch.setattr(compiling._OptimizedOnce, "_optimize_functions", recorded)
    assert numba.njit(pipeline_class=compiling.QuickCompiler)(lambda n: 2 * n)(21) == 42
    assert replaced
