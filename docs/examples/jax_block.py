import jax
import jax.numpy as jnp

import normkit as nk

jax.config.update("jax_platforms", "cpu")


def loss(parameters, x, key):
    branch = jnp.tanh(x @ parameters["linear"])
    y, _total = nk.add_layer_norm(branch, x, parameters["scale"], dropout=0.1, seed=key)
    return jnp.mean((y - 2 * x) ** 2)


@jax.jit
def step(parameters, x, key):
    value, gradients = jax.value_and_grad(loss)(parameters, x, key)
    return jax.tree.map(lambda p, g: p - 2 * g, parameters, gradients), value


x = jax.random.normal(jax.random.key(0), (32, 64))
parameters, losses = {"linear": jnp.zeros((64, 64)), "scale": jnp.ones(64)}, []
for key in jax.random.split(jax.random.key(1), 50):
    parameters, value = step(parameters, x, key)
    losses.append(value)
print("the loss fell by over 90%:", losses[-1] < 0.1 * losses[0])
