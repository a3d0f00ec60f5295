import jax
import jax.numpy as jnp

import normkit as nk

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.set_mesh(jax.make_mesh((4,), ("data",)))
split, whole = jax.P("data"), jax.P()


@jax.jit
@jax.shard_map(in_specs=(split, split, whole), out_specs=(split, whole))
def step(x, mask, running):
    y, saved = nk.batch_norm_forward(x, mask=mask, axis_name="data")
    return y, nk.update_running(*running, saved.moments)


x = jax.device_put(jnp.arange(8.0)[:, None], split)  # two examples on each device
mask = x[:, 0] < 5  # the last device has only padding
y, (mean, var) = step(x, mask, (jnp.zeros(1), jnp.ones(1)))
print(y.ravel().round(2), mean, var)
print("as without shard_map:", jnp.allclose(y, nk.batch_norm(x, mask=mask)))
