"""GPU times beside a device copy, PyTorch and torch.compile."""
