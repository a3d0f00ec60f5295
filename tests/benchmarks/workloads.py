"""What is timed: a fixed table of common calls, and fresh ones drawn from a seed."""

import math
from dataclasses import dataclass, replace

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np

FORWARD, BOTH = PASSES = ("forward", "forward+backward")
EPS = 1e-5
NEGATIVE_SLOPE = 0.01


@dataclass(frozen=True)
class Workload:
    norm: str  # layer, rms, batch, group or instance
    shape: tuple[int, ...]  # in memory order
    axis: int = -1  # of the features or channels
    dtype: str = "float32"
    groups: int | None = None
    parameters: bool = True
    mask: bool = False
    given: bool = False  # batch norm with given statistics
    add: bool = False
    dropout: float = 0.0
    modulated: bool = False  # each example has its own weight and bias, as in AdaLN
    skip: bool = False
    activation: str | None = None

    def __str__(self):
        words = {
            "masked": self.mask,
            "add": self.add,
            "modulated": self.modulated,
            self.norm: True,
            "skip": self.skip,
            self.activation: self.activation,
            "x".join(map(str, self.shape)): True,
            f"axis={self.axis}": not self.over_channels and self.axis != -1,
            "channels-last": self.over_channels and self.axis == -1,
            f"groups={self.groups}": self.groups,
            self.dtype: self.dtype != "float32",
            "given": self.given,
            "dropout": self.dropout,
            "no-parameters": not self.parameters,
        }
        return " ".join(word for word, applies in words.items() if applies)

    @property
    def over_channels(self):
        return self.norm in ("batch", "group", "instance")

    @property
    def features(self):
        return self.shape[self.axis]

    @property
    def feature_shape(self):
        """The shape in which a parameter broadcasts against x."""
        axis = self.axis % len(self.shape)
        return tuple(size if a == axis else 1 for a, size in enumerate(self.shape))

    @property
    def parameter_shape(self):
        return (self.shape[0], *self.feature_shape[1:]) if self.modulated else (self.features,)

    def statistics(self):
        """A shape for x, and the axes of that shape which one statistic covers."""
        axis, rank = self.axis % len(self.shape), len(self.shape)
        if not self.over_channels:
            return self.shape, (axis,)
        if self.norm == "group":
            split = (*self.shape[:axis], self.groups, -1, *self.shape[axis + 1 :])
            return split, tuple(a for a in range(1, rank + 1) if a != axis)
        first = 0 if self.norm == "batch" else 1
        return self.shape, tuple(a for a in range(first, rank) if a != axis)

    def arrays(self):
        """The inputs by normkit's names, and dy. Every process draws the same ones."""
        rng = np.random.default_rng(0)

        def normal(shape, mean, sd):
            # Repeating one block is much quicker than drawing hundreds of megabytes.
            block = mean + sd * rng.standard_normal(min(math.prod(shape), 250_007))
            return np.resize(block.astype(self.dtype), shape)

        inputs = {"x": normal(self.shape, 0.5, 2)}
        per_feature = (self.features,)
        if self.add:
            inputs["residual"] = normal(self.shape, 0, 1)
        if self.parameters:
            shape = self.parameter_shape
            inputs |= {"weight": normal(shape, 1, 0.3), "bias": normal(shape, 0, 0.3)}
            if self.norm == "rms":
                del inputs["bias"]
        if self.skip:
            inputs["skip"] = normal(self.shape, 0, 1)
        if self.given:
            inputs |= {"mean": normal(per_feature, 0.5, 0.3), "var": normal(per_feature, 4, 0.3)}
        if self.mask:
            inputs["mask"] = self._padding_mask(rng)
        return inputs, normal(self.shape, 0.1, 1)

    def _padding_mask(self, rng):
        """Each example is valid for between half and all of its positions."""
        shape = list(self.shape)
        shape[self.axis] = 1
        examples = shape[0] if math.prod(shape[1:]) > 1 else 1
        positions = math.prod(shape) // examples
        lengths = rng.integers(positions // 2 + 1, positions + 1, (examples, 1))
        return (np.arange(positions) < lengths).reshape(shape)


def differentiable(inputs):
    return [name for name in ("x", "residual", "weight", "bias", "skip") if name in inputs]


COMMON = [
    Workload("layer", (1, 768)),
    Workload("layer", (128, 768)),
    Workload("layer", (16384, 64)),
    Workload("layer", (2048, 768)),
    Workload("layer", (8192, 4096)),
    Workload("layer", (2048, 768), dtype="bfloat16"),
    Workload("rms", (2048, 768)),
    Workload("layer", (16, 96, 56, 56), axis=1),
    Workload("batch", (256, 512), axis=1),
    Workload("batch", (32, 64, 56, 56), axis=1),
    Workload("batch", (32, 56, 56, 64)),
    Workload("batch", (32, 512, 7, 7), axis=1),
    Workload("group", (4, 320, 64, 64), axis=1, groups=32),
    Workload("layer", (2048, 768), add=True),
    Workload("batch", (32, 256, 400), axis=1, mask=True),
]
# Each option beside the same call without it.
OPTIONS = [
    Workload("layer", (16, 128, 768)),
    Workload("layer", (16, 128, 768), mask=True),
    Workload("layer", (16, 128, 768), parameters=False),
    Workload("layer", (16, 128, 768), add=True),
    Workload("layer", (16, 128, 768), add=True, dropout=0.1),
    Workload("rms", (16, 128, 768), add=True),
    Workload("batch", (32, 256, 400), axis=1),
    Workload("batch", (32, 256, 400), axis=1, mask=True),
    Workload("batch", (32, 256, 400), axis=1, given=True),
    Workload("batch", (32, 20, 20, 256)),
    Workload("batch", (32, 20, 20, 256), mask=True),
]
# A norm with what follows it in a real model.
FUSED = [
    # ResNet-50: inside a block, and at its end
    Workload("batch", (32, 64, 56, 56), axis=1, activation="relu"),
    Workload("batch", (32, 56, 56, 64), activation="relu"),
    Workload("batch", (16, 512, 28, 28), axis=1, skip=True, activation="relu"),
    Workload("batch", (32, 14, 14, 1024), skip=True, activation="relu"),
    Workload("batch", (32, 2048, 7, 7), axis=1, skip=True, activation="relu"),
    # EfficientNet-B0
    Workload("batch", (32, 240, 28, 28), axis=1, activation="silu"),
    Workload("batch", (16, 56, 56, 144), activation="silu"),
    # The UNets of Stable Diffusion, and of ADM with its scale and shift
    Workload("group", (4, 320, 64, 64), axis=1, groups=32, activation="silu"),
    Workload("group", (4, 32, 32, 640), groups=32, activation="silu"),
    Workload("group", (8, 384, 32, 32), axis=1, groups=32, modulated=True, activation="silu"),
    # DiT-XL/2, on images of 256 and 512 pixels
    Workload("layer", (8, 256, 1152), modulated=True),
    Workload("layer", (4, 1024, 1152), dtype="bfloat16", modulated=True),
]

_KINDS = [
    ("layer", -1, {}),
    ("batch", 1, {}),
    ("rms", -1, {}),
    ("group", 1, {}),
    ("layer", -1, {"add": True}),
    ("batch", -1, {}),
    ("instance", 1, {}),
    ("layer", 1, {}),
    ("batch", 1, {"given": True}),
    ("group", -1, {}),
    ("layer", -1, {"add": True, "dropout": 0.1}),
    ("instance", -1, {}),
    ("rms", -1, {"add": True}),
    ("batch", -1, {"given": True}),
    ("layer", -1, {}),
    ("rms", 1, {}),
]


_FUSED_KINDS = [
    ("batch", 1, {"activation": "relu"}),
    ("group", -1, {"activation": "silu"}),
    ("layer", -1, {"modulated": True}),
    ("batch", -1, {"skip": True, "activation": "relu"}),
    ("group", 1, {"modulated": True, "activation": "silu"}),
    ("batch", -1, {"activation": "hardswish"}),
    ("instance", 1, {"activation": "leaky_relu"}),
    ("layer", -1, {"activation": "gelu"}),
    ("batch", 1, {"skip": True, "activation": "silu"}),
    ("rms", -1, {"modulated": True, "skip": True}),
    ("batch", -1, {"given": True, "activation": "relu6"}),
    ("layer", 1, {"activation": "gelu_tanh"}),
]


def fresh(seed, count, most_bytes=400e6):
    """Workloads that nobody tuned for. Kinds, dtypes, options and sizes are each spread evenly."""
    extras = [{}, {"mask": True}, {}, {"parameters": False}, {}]
    return _drawn(np.random.default_rng(seed), count, _KINDS, extras, 2e3, most_bytes)


def fresh_fused(seed, count, most_bytes=400e6):
    """Likewise, with an epilogue, and from the size of a model's smallest layers up."""
    rng, workloads = np.random.default_rng(seed), []
    for each in _drawn(rng, count, _FUSED_KINDS, [{}], min(2e5, most_bytes), most_bytes):
        if each.modulated and not each.over_channels:
            rows, features = each.shape
            examples = int(rng.integers(1, min(rows, 32), endpoint=True))
            each = replace(each, shape=(examples, rows // examples, features))
        workloads.append(each)
    return workloads


def _drawn(rng, count, kinds, extras, least_bytes, most_bytes):
    def dealt(choices):
        return rng.permutation(np.resize(choices, count)).tolist()

    def between(low, high):
        return round(math.exp(rng.uniform(math.log(low), math.log(max(low, high)))))

    def width(most):
        drawn = between(3, most)
        return drawn if drawn < 16 or rng.random() < 0.5 else drawn // 16 * 16

    dtypes = dealt(["float32", "bfloat16", "float32", "float64", "float32", "float16"])
    extras = dealt(extras)
    shares = (rng.permutation(count) + rng.random(count)) / count
    sizes = least_bytes * (most_bytes / least_bytes) ** shares
    workloads = []
    for index, (dtype, extra, size) in enumerate(zip(dtypes, extras, sizes, strict=True)):
        norm, axis, options = kinds[index % len(kinds)]
        elements = int(size) // np.dtype(dtype).itemsize
        if norm in ("layer", "rms") and axis == -1:
            features = width(min(elements, 4_000_000 if rng.random() < 0.3 else 16_384))
            shape = (elements // features, features)
        else:
            features = width(min(elements // 8, 4096))
            positions = elements // features
            side = between(2, min(math.isqrt(positions), 512))
            batch = positions // side**2
            shape = (batch, features, side, side) if axis == 1 else (batch, side, side, features)
            if norm == "batch" and axis == 1 and rng.random() < 0.3:
                shape = (positions, features)
        if norm == "group":
            divisors = [n for n in range(1, 33) if features % n == 0 and n < features]
            options = options | {"groups": int(rng.choice(divisors))}
        workloads.append(Workload(norm, shape, axis, dtype, **options, **extra))
    return workloads
