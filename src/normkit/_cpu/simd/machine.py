"""The vector width and cache sizes of the processor that kernels are compiled for."""

from pathlib import Path

from llvmlite import binding
from numba.core import codegen, config

_features = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = frozenset(name[1:] for name in _features.split(",") if name.startswith("+"))
X86 = binding.get_process_triple().startswith("x86")
ARM = binding.get_process_triple().startswith(("aarch64", "arm64"))

# float32 values in a vector. Narrower registers than 256 bits work in pairs.
LANES = 16 if "avx512bw" in FEATURES else 8
VECTOR_REGISTERS = 32 if LANES == 16 else 16  # that hold LANES float32 values each
CONVERTS_FLOAT16 = "f16c" in FEATURES or not X86
LINE = 64
PAGE = 4096  # or a multiple of it

# The sizes of elements that are quick to load and to store under a mask. AMD, which alone has
# SSE4a, runs AVX's masked stores in microcode.
MASKED_LOADS = (1, 2, 4, 8) if LANES == 16 else (4, 8) if "avx" in FEATURES else ()
MASKED_STORES = () if LANES < 16 and "sse4a" in FEATURES else MASKED_LOADS


def _cache_sizes() -> dict[int, int]:
    sizes = {1: 32 << 10, 2: 512 << 10, 3: 16 << 20}  # where the system does not say
    for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        if size.with_name("type").read_text().strip() != "Instruction":
            kibibytes = int(size.read_text().strip().removesuffix("K"))
            sizes[int(size.with_name("level").read_text())] = kibibytes << 10
    return sizes


_sizes = _cache_sizes()
L1, L2, LAST_LEVEL = _sizes[1], _sizes[2], _sizes[max(_sizes)]
