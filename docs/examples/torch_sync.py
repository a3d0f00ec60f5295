import tempfile

import torch
import torch.distributed as dist
from torch import nn

import normkit.torch

SHARES = [[1.0, 2.0, 3.0], [6.0]]


def train(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=len(SHARES))
    model = nn.Sequential(nn.BatchNorm1d(1, momentum=1), nn.Linear(1, 1))
    normkit.torch.SyncBatchNorm.convert_sync_batchnorm(model)
    parallel = nn.parallel.DistributedDataParallel(model)

    parallel(torch.tensor(SHARES[rank])[:, None]).sum().backward()
    if rank == 0:
        print(model[0].running_mean, model[0].running_var)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (folder,), len(SHARES))
