import jax
from flax import nnx

import normkit as nk

jax.config.update("jax_platforms", "cpu")


# --8<-- [start:layers]
def value(parameter):
    return None if parameter is None else parameter[...]


def ranked(mask, x):  # Flax's masks broadcast from the last axis
    return None if mask is None else jax.lax.broadcast_to_rank(mask, x.ndim)


class LayerNorm(nnx.LayerNorm):
    def __call__(self, x, *, mask=None):
        assert self.reduction_axes == self.feature_axes and self.axis_name is None
        options = {"axis": self.feature_axes, "eps": self.epsilon, "mask": ranked(mask, x)}
        return nk.layer_norm(x, value(self.scale), value(self.bias), **options)


class BatchNorm(nnx.BatchNorm):
    def __call__(self, x, use_running_average=None, *, mask=None):
        assert self.axis_index_groups is None
        arrays = x, value(self.scale), value(self.bias)
        options = {"channel_axis": self.axis, "eps": self.epsilon, "mask": ranked(mask, x)}
        mean, var = self.mean[...], self.var[...]
        if self.use_running_average if use_running_average is None else use_running_average:
            return nk.batch_norm(*arrays, mean=mean, var=var, **options)
        y, saved = nk.batch_norm_forward(*arrays, axis_name=self.axis_name, **options)
        batch = jax.lax.stop_gradient(saved.moments)
        self.mean[...], self.var[...] = nk.update_running(
            mean, var, batch, momentum=1 - self.momentum, unbiased=False
        )
        return y


# --8<-- [end:layers]

if __name__ == "__main__":
    # --8<-- [start:use]
    x = jax.random.normal(jax.random.key(0), (32, 8)) + 3
    stock, ours = nnx.BatchNorm(8, rngs=nnx.Rngs(0)), BatchNorm(8, rngs=nnx.Rngs(0))
    stock(x)  # moves its running statistics
    nnx.update(ours, nnx.state(stock))
    for layer in stock, ours:
        layer.eval()
    print("the same in inference:", jax.numpy.allclose(ours(x), stock(x), atol=1e-5))
    # --8<-- [end:use]
