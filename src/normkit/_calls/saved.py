"""What a forward call hands to `backward`, and what that returns."""

from operator import attrgetter
from typing import Any, NamedTuple

from normkit._core.backend import Array
from normkit._core.operands import DIFFERENTIABLE, SAVED, names
from normkit._math.moments import Moments

# These take any object with such attributes, and give a tuple in the table's order.
saved_of = attrgetter(*names(SAVED))
differentiable_of = attrgetter(*names(DIFFERENTIABLE))


class Gradients(NamedTuple):
    """The gradient of each input, or None for one that the forward call was not given."""

    x: Array
    weight: Array
    bias: Array
    residual: Array


class Saved:
    """What `backward` needs: references to the inputs, and a few numbers for each statistic.

    Do not change the inputs in place before calling `backward`.
    """

    # Forward programs fill these. After a fused add, x is the total.
    __slots__ = (*names(SAVED), "operation", "fields", "seed")
    x: Array
    mask: Array
    stats: Array
    operation: Any
    fields: Array  # of the moments, or None
    seed: int

    def backward(self, dy: Any, dtotal: Any) -> Gradients:
        given = (dy, dtotal, None) + saved_of(self)  # noqa: RUF005  (unpacking builds a list first)
        return self.operation.gradients.call(None, False, given, self.seed)

    @property
    def moments(self) -> Moments:
        """The count, mean and variance of the elements behind each statistic.

        Batch and instance norm have them at hand. The other norms compute them when asked.
        """
        if self.fields is None:
            return self.operation.measure(self.x, self.mask)
        return self.operation.unpack_moments(self.fields)
