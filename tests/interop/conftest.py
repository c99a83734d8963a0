import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """Or a function that many tests compile would pass Dynamo's limit, and run as it is."""
    torch.compiler.reset()
    torch.manual_seed(0)
