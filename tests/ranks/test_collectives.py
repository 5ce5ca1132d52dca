import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

import conformance
from conformance.ranks.instruments import bridges
from tests.corpus.losses.gathered import gathered
from tests.marks import slow_after


def after(action, **declaration):
    @conformance.adapter(devices="cpu", **declaration)
    def loss(logits, target, shard):
        action(shard)
        return gathered(logits, target, shard)

    return conformance.check(loss, level="quick", world_sizes=[2], k="fp32-unit_scale", timeout=3600)


def different_sizes(shard):
    if shard.rank == 0:
        dist.all_reduce(torch.ones(2), group=shard.group)
    else:
        dist.all_reduce(torch.ones(3), group=shard.group)


def test_a_mismatch_names_both_ranks_source_lines():
    (message,) = (result.message for result in after(different_sizes).failures if result.check == "collectives")
    first = different_sizes.__code__.co_firstlineno
    assert "differ in size" in message
    assert re.findall(r"rank (\d): .* size (\d)\) at test_collectives.py:(\d+)", message) == [
        ("0", "2", str(first + 2)),
        ("1", "3", str(first + 4)),
    ]


def in_a_custom_op(shard):
    @torch.library.custom_op("test::hidden", mutates_args=())
    def hidden(x: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(x.clone(), dist.ReduceOp.MAX if shard.rank else dist.ReduceOp.SUM)
        return x.clone()

    hidden(torch.ones(1))


def on_different_groups(shard):
    groups = [dist.new_group([0, 1]) for _ in range(2)]
    dist.all_reduce(torch.ones(1), group=groups[shard.rank])


@pytest.mark.parametrize(
    ("action", "words"),
    slow_after(
        5,
        [
            (in_a_custom_op, "differ in reduction"),
            (on_different_groups, "differ in group"),
            (lambda shard: dist.broadcast(torch.ones(1), shard.rank), "differ in root"),
            (lambda shard: shard.rank and dist.barrier(), "differ in op"),
            (lambda shard: dist.all_reduce(torch.ones(2, 2).T), "not contiguous"),
            (lambda shard: dist.all_reduce(torch.ones(1).int(), dist.ReduceOp.BOR), "bitwise"),
            (
                lambda shard: funcol.all_reduce(torch.ones(1), ["sum", "max"][shard.rank], shard.group) + 1,
                "in reduction",
            ),
            (
                lambda shard: dist.all_gather_coalesced([[torch.ones(1)] for _ in "ab"], [torch.ones(1)]),
                "only gloo has",
            ),
            (lambda shard: dist.recv(torch.ones(1)) if shard.rank else dist.send(torch.ones(1), 1), "only gloo has"),
            (lambda shard: dist.monitored_barrier(), "only gloo has"),
            (lambda shard: dist.reduce_scatter_tensor(torch.ones(2, 2).T, torch.ones(4, 2)), "silently misorders"),
            (lambda shard: dist.all_reduce_coalesced([torch.ones(2, 4)[:, ::2]]), "gaps or overlaps"),
            (lambda shard: dist.all_reduce_coalesced([torch.ones(2, 2).transpose(0, shard.rank)]), "in memory order"),
        ],
    ),
)
def test_what_nccl_would_not_take_fails_on_gloo(action, words):
    assert any(words in result.message for result in after(action).failures if result.check == "collectives")


def forms_that_gloo_lacks(shard):
    mine = torch.full((2, 3), shard.rank + 1.0)
    stacked = torch.empty(2, 2, 3)
    dist.all_gather_into_tensor(stacked, mine)
    assert stacked.mean((1, 2)).tolist() == [1, 2]
    row = torch.empty(3)
    dist.reduce_scatter_tensor(row, mine)
    assert row.tolist() == [3] * 3
    parts = [torch.empty(1), torch.empty(2)]
    dist.all_gather(parts, mine[0, : shard.rank + 1], async_op=True).wait()
    assert torch.cat(parts).tolist() == [1, 2, 2]
    parts = [torch.empty(shard.rank + 1) for _ in range(2)]
    dist.all_to_all(parts, [mine[0, :1], mine[0, :2]])
    assert [part.mean().item() for part in parts] == [1, 2]
    dist.all_reduce(mine, dist._make_nccl_premul_sum(0.5))
    assert mine.unique().tolist() == [1.5]
    dist.reduce_scatter_tensor(row, mine.flatten(), dist._make_nccl_premul_sum(2.0))
    assert (row.tolist(), mine.unique().tolist()) == ([6] * 3, [1.5])
    transposed = torch.arange(4.0).view(2, 2).T
    dist.all_reduce_coalesced([transposed])
    assert transposed.tolist() == [[0, 4], [2, 6]]


def test_forms_that_only_gloo_lacks_are_bridged_and_reported():
    report = after(forms_that_gloo_lacks)
    assert report.ok, str(report)
    assert len(report.notes) == 5
    assert "PREMUL_SUM was bridged" in str(report)


def as_if_on_cuda(shard):
    """Every tensor is taken for a CUDA one, but for the copies that staging makes."""
    copies, through_the_host = [], bridges._through_the_host
    bridges.needs_staging = lambda tensor: not copies

    def staged(op, arguments):
        copies.append(True)
        try:
            return through_the_host(op, arguments)
        finally:
            copies.pop()

    bridges._through_the_host = staged


def a_ring_and_the_rest(shard):
    received, other = torch.zeros(2), 1 - shard.rank
    sent = torch.full((2,), shard.rank + 1.0)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv, received, other), dist.P2POp(dist.isend, sent, other)]):
        work.wait()
    assert received.tolist() == [other + 1] * 2
    assert funcol.all_gather_into_tensor_coalesced([sent], shard.group)[0].tolist() == [1, 1, 2, 2]
    forms_that_gloo_lacks(shard)


def test_on_shared_gpus_collectives_go_through_the_host():
    report = after(a_ring_and_the_rest, setup=as_if_on_cuda)
    assert report.ok, str(report)
    assert "a collective of CUDA tensors was bridged" in str(report)


def test_sends_and_receives_pair_up():
    assert after(lambda shard: (dist.recv if shard.rank else dist.send)(torch.ones(1), 1 - shard.rank)).ok


def test_the_count_and_bytes_are_recorded():
    (run,) = after(lambda shard: dist.all_reduce(torch.ones(5))).runs
    assert run.collectives == {
        "count": {"forward": 2, "backward": 0},
        "bytes": {"forward": 20 + 35 * 22 * 4, "backward": 0},
    }
