"""A norm written out in array operations, as users do where a framework lacks it."""

from ..workloads import EPS


def written_out(
    workload, rsqrt, one_pass, x, weight=None, bias=None, mask=None, mean=None, var=None
):
    """With `one_pass` the variance is E[x²] - E[x]², as in Flax: quicker, and less accurate."""
    shape, axes = workload.statistics()
    along = workload.feature_shape
    if mean is not None:
        h = (x - mean.reshape(along)) * rsqrt(var.reshape(along) + EPS)
    else:
        x = x.reshape(shape)
        # A mask covers whole statistics of layer and RMS norm, so only their output needs it.
        valid = mask if workload.over_channels else None
        if valid is not None and workload.norm == "group":
            valid = valid[..., None] if workload.axis == -1 else valid[:, None]

        def average(array):
            if valid is None:
                return array.mean(axes, keepdims=True)
            depth = workload.features // (workload.groups or workload.features)
            count = depth * valid.sum(axes, keepdims=True)
            return (array * valid).sum(axes, keepdims=True) / count

        if workload.norm == "rms":
            h = x * rsqrt(average(x * x) + EPS)
        else:
            mean = average(x)
            var = average(x * x) - mean * mean if one_pass else average((x - mean) ** 2)
            h = (x - mean) * rsqrt(var + EPS)
        h = h.reshape(workload.shape)
    along = workload.parameter_shape if workload.modulated else along
    y = h if weight is None else h * weight.reshape(along)
    y = y if bias is None else y + bias.reshape(along)
    return y if mask is None else y * mask
