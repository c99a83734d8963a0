"""One of two processes that train a swapped and a compiled model under DistributedDataParallel."""

import copy
import datetime
import sys

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import nbops
from nbops.interop.torch import fuse_residual_blocks
from tests.nn import torch_resnet


def main(rank, rendezvous):
    distributed.init_process_group(
        "gloo", f"file://{rendezvous}", datetime.timedelta(seconds=100), world_size=2, rank=rank
    )
    torch.manual_seed(0)
    plain = torch_resnet.ResNet((2, 1), 5, bottleneck=True, width=48).double()
    fused, compiled = fuse_residual_blocks(copy.deepcopy(plain)), copy.deepcopy(plain)
    torch.manual_seed(1 + rank)
    batches = [(torch.randn(3, 3, 16, 16).double(), torch.randint(5, (3,))) for _ in range(2)]
    for model in (plain, fused, compiled):
        parallel = DistributedDataParallel(model, bucket_cap_mb=1)  # so Dynamo cuts its graph
        if model is compiled:
            parallel = torch.compile(parallel, backend="nbops")
        optimizer = torch.optim.SGD(parallel.parameters(), 0.1, 0.9)
        for images, labels in batches:
            optimizer.zero_grad()
            with nbops.profile() as profile:
                torch.nn.functional.cross_entropy(parallel(images), labels).backward()
            optimizer.step()
        names = {launch.name for launch in profile.launches}
        assert ("fused_dconv_drelu_dbn" in names) == (model is not plain)
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-8, atol=1e-10)
    print(sum(parameter.sum().item() for parameter in fused.parameters()))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
