import io

import equinox as eqx
import jax

import normkit as nk

jax.config.update("jax_platforms", "cpu")


# --8<-- [start:layers]
class LayerNorm(eqx.nn.LayerNorm):
    def __call__(self, x, *, key=None):
        return nk.layer_norm(x, self.weight, self.bias, axis=range(x.ndim), eps=self.eps)


class BatchNorm(eqx.nn.BatchNorm):
    def __call__(self, x, state, *, key=None, inference=None):
        assert self.mode == "batch"
        arrays = x, self.weight, self.bias
        options = {"channel_axis": 0, "eps": self.eps, "axis_name": self.axis_name}
        steps, (mean, var) = state.get(self.batch_counter), state.get(self.batch_state_index)
        if self.inference if inference is None else inference:
            share = jax.numpy.where(steps == 0, 1, 1 - self.momentum**steps)
            return nk.batch_norm(*arrays, mean=mean / share, var=var / share, **options), state
        y, saved = nk.batch_norm_forward(*arrays, **options)
        running = nk.update_running(
            mean, var, saved.moments, momentum=1 - self.momentum, unbiased=False
        )
        return y, state.set(self.batch_counter, steps + 1).set(self.batch_state_index, running)


# --8<-- [end:layers]

if __name__ == "__main__":
    # --8<-- [start:use]
    def run(layer, state, x):
        return jax.vmap(layer, (0, None), (0, None), axis_name="batch")(x, state)

    x = jax.random.normal(jax.random.key(0), (32, 8)) + 3
    stock, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(8, "batch", mode="batch")
    _, state = run(stock, state, x)  # moves its running statistics
    eqx.tree_serialise_leaves(file := io.BytesIO(), (stock, state))
    file.seek(0)
    fresh = eqx.nn.make_with_state(BatchNorm)(8, "batch", mode="batch")
    ours = eqx.tree_deserialise_leaves(file, fresh)
    got, wanted = (run(*eqx.nn.inference_mode(each), x)[0] for each in (ours, (stock, state)))
    print("the same in inference:", jax.numpy.allclose(got, wanted, atol=1e-5))
    # --8<-- [end:use]
