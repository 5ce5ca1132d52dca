import pytest
import torch._dynamo  # noqa: F401  It lists Tensor's attributes once, which must not be while `as_if_on_a_gpu` patches one.
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


@pytest.fixture
def fake_group():
    """Rank 0 of ``world`` ranks, whose collectives send nothing: its group, and a mesh of one dimension."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def start(world):
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
        return dist.group.WORLD, init_device_mesh("cpu", (world,))

    yield start
    dist.destroy_process_group()
