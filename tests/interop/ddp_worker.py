"""One of two processes that train a fused model under DistributedDataParallel."""

import copy
import datetime
import sys

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from nbops.interop.torch import fuse_residual_blocks
from tests.nn import torch_resnet


def main(rank, rendezvous):
    distributed.init_process_group(
        "gloo", f"file://{rendezvous}", datetime.timedelta(seconds=100), world_size=2, rank=rank
    )
    torch.manual_seed(0)
    plain = torch_resnet.ResNet((2, 1), 5, bottleneck=True, width=4).double()
    fused = fuse_residual_blocks(copy.deepcopy(plain))
    torch.manual_seed(1 + rank)
    batches = [(torch.randn(3, 3, 16, 16).double(), torch.randint(5, (3,))) for _ in range(2)]
    for model in (plain, fused):
        parallel = DistributedDataParallel(model)
        optimizer = torch.optim.SGD(parallel.parameters(), 0.1, 0.9)
        for images, labels in batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(parallel(images), labels).backward()
            optimizer.step()
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), rtol=1e-8, atol=1e-10)
    print(sum(parameter.sum().item() for parameter in fused.parameters()))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
