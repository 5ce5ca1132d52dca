"""What a rank must get right on a GPU, as far as a CPU can show it: TF32, waits on NCCL, and a trainer's device."""

import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import conformance
from conformance.adapters import our_steps
from conformance.adapters.trainers import lightning
from conformance.ranks.instruments.faults import Faults
from conformance.ranks.instruments.tracer import Tracer
from tests.ranks.test_collectives import after


def reduced_precisions():
    """The switches that allow less than fp32. Reading an old one raises if it disagrees with a new one."""
    backends = torch.backends
    found = {"cuBLAS": backends.cuda.matmul.allow_tf32, "cuDNN": backends.cudnn.allow_tf32}
    if hasattr(backends, "fp32_precision"):
        owners = {"all": backends, "conv": backends.cudnn.conv, "rnn": backends.cudnn.rnn}
        owners |= {"oneDNN": backends.mkldnn.matmul, "oneDNN conv": backends.mkldnn.conv}
        found |= {name: owner.fp32_precision in ("tf32", "bf16") for name, owner in owners.items()}
    return [name for name, is_on in found.items() if is_on]


def turn_tf32_on():
    torch.backends.cudnn.allow_tf32 = True
    if hasattr(torch.backends, "fp32_precision"):
        torch.backends.fp32_precision = torch.backends.cudnn.fp32_precision = "tf32"


@pytest.mark.slow
def test_tf32_is_off_in_every_case_though_each_turns_it_on():
    @conformance.trainer(dtypes={"fp32"})
    def step(model, batch, shard):
        assert not reduced_precisions()
        turn_tf32_on()
        return our_steps.ddp.function(model, batch, shard)

    report = conformance.check(step, level="quick", world_sizes=[2])
    assert report.ok, str(report)
    assert len(report.runs) > 1


def test_tf32_stays_on_for_a_loss_whose_setup_turns_it_on():
    def check(shard):
        assert "cuDNN" in reduced_precisions()
        torch.backends.cudnn.allow_tf32 = False

    def setup(shard):
        torch.backends.cudnn.allow_tf32 = True

    report = after(check, setup=setup)
    assert report.ok, str(report)


@pytest.mark.parametrize(("backend", "coalesced"), [("gloo", False), ("nccl", False), ("nccl", True)])
def test_a_result_appears_only_after_its_wait(backend, coalesced, on_ranks):
    def run(rank):
        works, value = [], torch.tensor([rank + 1.0])
        with (
            mock.patch.object(dist, "get_backend", return_value=backend),
            # gloo coalesces nothing, so the one work of the calls stands in for that of their launch.
            mock.patch.object(dist.ProcessGroup, "_start_coalescing"),
            mock.patch.object(dist.ProcessGroup, "_end_coalescing", side_effect=lambda *_: works[0]),
        ):
            tracer = Tracer(lambda collective: True, value.device, Faults())
            tracer.slow_network = True
            with tracer._hooks, tracer.phase("forward"):
                if coalesced:
                    dist.group.WORLD._start_coalescing(value.device)
                works.append(dist.all_reduce(value, async_op=True))
                work = dist.group.WORLD._end_coalescing(value.device) if coalesced else works[0]
                with tracer.phase(None):
                    dist.barrier()  # by which the sum has arrived
                early = value.item()
                work.wait()
        return early, value.item(), tracer.pending.abandoned()

    assert on_ranks(2, run) == [(1, 3, []), (2, 3, [])]


@pytest.mark.parametrize("gpus", [(0, 0), (2, 3)], ids=["shared", "leased"])
@pytest.mark.parametrize("rank", [0, 1])
def test_lightning_gets_the_ranks_own_gpu(gpus, rank, monkeypatch):
    """Lightning takes ``devices[local_rank]``, and needs devices times nodes to be the number of ranks."""

    class Elastic:
        def local_rank(self):
            return gpus[rank]  # LOCAL_RANK

    trainer = mock.Mock(side_effect=StopIteration)
    library = types.SimpleNamespace(LightningModule=torch.nn.Module, Trainer=trainer, TorchElasticEnvironment=Elastic)
    for name in ("lightning", "lightning.pytorch", "lightning.pytorch.plugins.environments"):
        monkeypatch.setitem(sys.modules, name, library)
    shard = types.SimpleNamespace(rank=rank, world_size=2, device=torch.device("cuda", gpus[rank]))
    monkeypatch.setattr(lightning.batches, "own_rows", lambda batch, shard: [])
    with pytest.raises(StopIteration):
        lightning.lightning.function(None, None, shard)
    given = trainer.call_args.kwargs
    devices = given["devices"] if isinstance(given["devices"], list) else list(range(given["devices"]))
    assert max(devices) <= max(gpus)
    assert devices[given["plugins"].local_rank()] == gpus[rank]
    assert len(devices) * given.get("num_nodes", 1) == 2
