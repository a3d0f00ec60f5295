"""Train an MLP with a norm before each Linear on handwritten digits, then fold the norms away.

The data is scikit-learn's copy of Alpaydin and Kaynak's optical digits, from the UCI repository.
"""

import numpy as np
from sklearn.datasets import load_digits

import normkit as nk

rng = np.random.default_rng(0)
images, labels = load_digits(return_X_y=True)
held_out, training = np.split(rng.permutation(len(images)), [400])

# --8<-- [start:train]
norms = [nk.BatchNorm(64, dtype="float64"), nk.LayerNorm(128, dtype="float64")]
weights = [rng.normal(0, 64**-0.5, (128, 64)), rng.normal(0, 128**-0.5, (10, 128))]
biases = [np.zeros(128), np.zeros(10)]


def forward(x):
    """The logits, and what backward needs: the input of each Linear, and the ReLU's output."""
    first = norms[0](x)
    hidden = np.maximum(first @ weights[0].T + biases[0], 0)
    second = norms[1](hidden)
    return second @ weights[1].T + biases[1], (first, second), hidden


for _epoch in range(20):
    for batch in np.array_split(rng.permutation(training), 25):
        logits, inputs, hidden = forward(images[batch])
        scores = np.exp(logits - logits.max(1, keepdims=True))
        d = (scores / scores.sum(1, keepdims=True) - np.eye(10)[labels[batch]]) / len(batch)
        for i in (1, 0):
            dx = norms[i].backward(d @ weights[i])
            weights[i] -= 0.1 * d.T @ inputs[i]
            biases[i] -= 0.1 * d.sum(0)
            norms[i].weight -= 0.1 * norms[i].weight_grad
            norms[i].bias -= 0.1 * norms[i].bias_grad
            d = dx * (hidden > 0) if i else None

for norm in norms:
    norm.eval()
predicted = forward(images[held_out])[0].argmax(1)
print("held-out accuracy is over 95%:", np.mean(predicted == labels[held_out]) > 0.95)
# --8<-- [end:train]

# --8<-- [start:fold]
batch_norm, layer_norm = norms
weight0, bias0 = nk.fold_batch_norm(
    weights[0],
    biases[0],
    mean=batch_norm.running_mean,
    var=batch_norm.running_var,
    norm_weight=batch_norm.weight,
    norm_bias=batch_norm.bias,
    eps=batch_norm.eps,
    norm_first=True,
)
weight1, bias1 = nk.fold_affine(
    weights[1], biases[1], norm_weight=layer_norm.weight, norm_bias=layer_norm.bias
)

hidden = np.maximum(images[held_out] @ weight0.T + bias0, 0)  # the batch norm is gone
folded = nk.layer_norm(hidden) @ weight1.T + bias1  # the layer norm has lost its parameters
print("predictions changed by folding:", np.sum(folded.argmax(1) != predicted))
# --8<-- [end:fold]
