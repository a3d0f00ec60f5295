"""A post-norm Transformer encoder layer, forward and backward, on NumPy alone."""

import numpy as np

import normkit as nk


class EncoderLayer:
    """Its parameters have the names and shapes of `torch.nn.TransformerEncoderLayer`'s."""

    def __init__(self, width, heads, hidden, dropout, rng):
        self.heads, self.dropout, self.rng = heads, dropout, rng
        self.parameters, self.gradients, self.saved = {}, {}, {}
        for name, shape in {
            "self_attn.in_proj_": (3 * width, width),
            "self_attn.out_proj.": (width, width),
            "linear1.": (hidden, width),
            "linear2.": (width, hidden),
        }.items():
            self.parameters[name + "weight"] = rng.normal(0, shape[1] ** -0.5, shape)
            self.parameters[name + "bias"] = np.zeros(shape[0])
        for name in ("norm1.", "norm2."):
            self.parameters[name + "weight"] = np.ones(width)
            self.parameters[name + "bias"] = np.zeros(width)

    def __call__(self, x):
        """x is (batch, time, width)."""
        attended = self.attention(self.linear("self_attn.in_proj_", x))
        x = self.add_and_norm("norm1.", self.linear("self_attn.out_proj.", attended), x)
        hidden = np.maximum(self.linear("linear1.", x), 0)
        return self.add_and_norm("norm2.", self.linear("linear2.", hidden), x)

    def backward(self, dy):
        dbranch, dx = self.add_and_norm_backward("norm2.", dy)
        dhidden = self.linear_backward("linear2.", dbranch) * (self.saved["linear2."] > 0)
        dx = dx + self.linear_backward("linear1.", dhidden)
        dbranch, dx = self.add_and_norm_backward("norm1.", dx)
        dqkv = self.attention_backward(self.linear_backward("self_attn.out_proj.", dbranch))
        return dx + self.linear_backward("self_attn.in_proj_", dqkv)

    # --8<-- [start:fused]
    def add_and_norm(self, name, branch, residual):
        (y, _total), self.saved[name] = nk.add_layer_norm_forward(
            branch,
            residual,
            self.parameters[name + "weight"],
            self.parameters[name + "bias"],
            dropout=self.dropout,
            seed=self.rng.integers(2**63),
        )
        return y

    def add_and_norm_backward(self, name, dy):
        g = nk.backward(dy, self.saved[name])
        self.gradients[name + "weight"], self.gradients[name + "bias"] = g.weight, g.bias
        return g.x, g.residual

    # --8<-- [end:fused]

    def linear(self, name, x):
        self.saved[name] = x
        return x @ self.parameters[name + "weight"].T + self.parameters[name + "bias"]

    def linear_backward(self, name, dy):
        self.gradients[name + "weight"] = np.tensordot(dy, self.saved[name], ((0, 1), (0, 1)))
        self.gradients[name + "bias"] = dy.sum((0, 1))
        return dy @ self.parameters[name + "weight"]

    def attention(self, qkv):
        q, k, v = map(self.split_heads, np.split(qkv, 3, axis=-1))
        scores = q @ k.mT / q.shape[-1] ** 0.5
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        self.saved["attention"] = q, k, v, weights
        return self.join_heads(weights @ v)

    def attention_backward(self, dy):
        q, k, v, weights = self.saved["attention"]
        dy = self.split_heads(dy)
        dweights = dy @ v.mT
        dscores = weights * (dweights - (dweights * weights).sum(-1, keepdims=True))
        dscores /= q.shape[-1] ** 0.5
        dqkv = dscores @ k, dscores.mT @ q, weights.mT @ dy
        return np.concatenate([self.join_heads(part) for part in dqkv], axis=-1)

    def split_heads(self, x):
        return x.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2)

    def join_heads(self, x):
        return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    layer = EncoderLayer(width=16, heads=4, hidden=32, dropout=0.1, rng=rng)
    x = rng.normal(size=(8, 10, 16))
    target = np.broadcast_to(x.mean(1, keepdims=True), x.shape)  # needs attention over time

    for step in range(201):
        error = layer(x) - target
        layer.backward(2 * error / error.size)
        for name, gradient in layer.gradients.items():
            layer.parameters[name] -= 0.5 * gradient
        if step % 100 == 0:
            print(f"step {step:3}: loss {np.mean(error**2):.2f}")
