"""What a forward call hands to `backward`, and what that returns."""

from operator import attrgetter
from typing import Any, NamedTuple, Self

from normkit._core.backend import Array
from normkit._core.operands import DIFFERENTIABLE, INPUTS, names
from normkit._math.moments import Moments

# These take `Inputs`, or anything with their names, and give a tuple in the table's order.
saved_inputs_of = attrgetter(*names(each for each in INPUTS if each.saved))
differentiable_of = attrgetter(*names(DIFFERENTIABLE))


class _Gradients(NamedTuple):
    x: Array
    weight: Array
    bias: Array
    residual: Array


class Gradients(_Gradients):
    """The gradient of each input, or None for one that the forward call was not given.

    It unpacks as `x, weight, bias, residual`. That of the skip is the attribute `skip`.
    """

    skip: Array = None
    # With it, PyTorch's pytrees would take this for a mere named tuple, and drop the skip.
    _make = None  # type: ignore[assignment]

    def __new__(
        cls, x: Array, weight: Array, bias: Array, residual: Array, skip: Array = None
    ) -> Self:
        made = tuple.__new__(cls, (x, weight, bias, residual))
        if skip is not None:
            made.skip = skip
        return made

    def _asdict(self) -> dict[str, Array]:
        return super()._asdict() | vars(self)

    def _replace(self, /, **changes: Array) -> Self:
        return type(self)(**self._asdict() | changes)

    __replace__ = _replace

    def __repr__(self) -> str:
        return f"Gradients({', '.join(f'{n}={g!r}' for n, g in self._asdict().items())})"


class Saved:
    """What `backward` needs: references to the inputs, and a few numbers for each statistic.

    Do not change the inputs in place before calling `backward`. It compares checksums, and after
    a change raises an error, or on a GPU gives NaN.
    """

    __slots__ = ("arrays", "fields", "marks", "operation", "seed")  # a forward program fills them
    arrays: Any  # `SavedArrays`. After a fused add, their x is the total.
    fields: Array  # of the moments, or None
    marks: Any  # from `Marker.take`, or None
    operation: Any
    seed: int

    def backward(self, dy: Any, dtotal: Any) -> Gradients:
        given = (dy, dtotal, None) + self.arrays  # noqa: RUF005  (unpacking builds a list first)
        if self.marks is None:
            return self.operation.gradients.call(None, False, False, given, self.seed)
        return self.operation.gradients.call(None, False, True, given, self)

    @property
    def moments(self) -> Moments:
        """The count, mean and variance of the elements behind each statistic.

        Batch and instance norm have them at hand. The other norms compute them when asked.
        """
        if self.fields is None:
            try:
                moments = self.operation.measure(self.arrays.x, self.arrays.mask)
            except ValueError:
                self.operation.check_unchanged(self)  # which names an array that was reshaped
                raise
            self.operation.check_unchanged(self, moments.mean, moments.var)
            return moments
        return self.operation.unpack_moments(self.fields)
