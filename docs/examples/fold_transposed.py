import torch

import normkit as nk


# --8<-- [start:swap]
def swap(weight, groups):
    """(in, out / groups, ...) to (out, in / groups, ...), and back."""
    kernel = weight.shape[2:]
    grouped = weight.reshape(groups, -1, weight.shape[1], *kernel).swapaxes(1, 2)
    return grouped.reshape(groups * weight.shape[1], -1, *kernel)


@torch.no_grad()
def fold_transposed(conv, norm):
    weight, bias = nk.fold_batch_norm(
        swap(conv.weight, conv.groups),
        conv.bias,
        mean=norm.running_mean,
        var=norm.running_var,
        norm_weight=norm.weight,
        norm_bias=norm.bias,
        eps=norm.eps,
    )
    conv.weight.copy_(swap(weight, conv.groups))
    conv.bias = torch.nn.Parameter(bias)
    # --8<-- [end:swap]


if __name__ == "__main__":
    torch.manual_seed(0)
    conv, norm = torch.nn.ConvTranspose2d(4, 6, 3, groups=2), torch.nn.BatchNorm2d(6)
    x = torch.randn(8, 4, 5, 5)
    norm(conv(x))
    expected = norm.eval()(conv(x))
    fold_transposed(conv, norm)
    print("The same result:", torch.allclose(conv(x), expected, atol=1e-5))
