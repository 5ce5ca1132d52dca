import functools
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import impls
from impls import infer_cross_entropy_placements as infer
from tests.marks import slow

R = Replicate()


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape)


def spread(tensor, mesh, placements):
    return distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)


def test_placements_follow_the_logits():
    assert infer(3, logits=[Shard(0), Shard(2), Shard(1), Partial()], dim=1) == (
        (Shard(0), Shard(2), Shard(1), R),
        (Shard(0), Shard(1), R, R),
        (Shard(0), Shard(1), R, R),
        (Shard(0), Shard(2), Shard(1), R),
    )
    assert infer(3, logits=[Shard(-1), Shard(1)], dim=1, labels="keepdim").target == (Shard(2), R)
    assert infer(2, logits=[Shard(0), Shard(1)], labels="soft", reduction="mean")[1:3] == ((Shard(0), Shard(1)), (R, R))


def test_the_outputs_placements_lead_back_to_the_logits():
    choices = [R, Shard(0), Shard(1), Shard(2)]
    for placed, dim, labels in itertools.product(
        itertools.product(choices, repeat=2), range(3), ["hard", "keepdim", "soft"]
    ):
        plan = infer(3, logits=placed, dim=dim, labels=labels)
        assert infer(3, loss=plan.loss, softmax=plan.softmax, dim=dim, labels=labels) == plan
        assert infer(3, loss=plan.loss, dim=dim, labels=labels).logits == tuple(
            R if p == Shard(dim) else p for p in placed
        )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "give either"),
        ({"logits": [Shard(3)]}, "out of range"),
        ({"logits": [_StridedShard(2, split_factor=2)]}, "plain ranges"),
        ({"logits": [R], "dim": 3}, "dim 3"),
        ({"loss": [Shard(0)], "softmax": [Shard(1)]}, "cannot shard both"),
    ],
)
def test_placements_that_cannot_be_are_named(arguments, words):
    with pytest.raises(ValueError, match=words):
        infer(3, **arguments)


@pytest.mark.parametrize("shape", [slow((4,)), (2, 2)])
def test_any_placement_of_logits_and_target_matches_one_device(on_ranks, shape):
    def run(rank):
        mesh, rng = mesh_of(*shape), random.Random(0)
        torch.manual_seed(0)
        for _ in range(40):
            dim, reduction = rng.randrange(3), rng.choice(["none", "mean", "sum"])
            whole = torch.randn(5, 3, 7, dtype=torch.float64, requires_grad=True)
            classes, labels = whole.shape[dim], rng.choice(["hard", "keepdim", "soft"])
            ids = torch.randint(classes, whole.sum(dim).shape).masked_fill(whole.sum(dim) > 2, -100)
            target = {"hard": ids, "keepdim": ids.unsqueeze(dim).int(), "soft": torch.rand_like(whole)}[labels]
            options = {"reduction": reduction, "label_smoothing": rng.choice([0, 0.2])}
            weight = rng.choice([None, torch.rand(classes, dtype=torch.float64)])
            right = F.cross_entropy(
                whole.movedim(dim, 1), target.movedim(dim, 1) if labels == "soft" else ids, weight, **options
            )
            upstream = torch.randn_like(right)

            placed = [rng.choice([R, Shard(0), Shard(1), Shard(2)]) for _ in shape]
            logits = spread(whole, mesh, placed).requires_grad_()
            if rng.random() < 0.7:
                target = spread(target, mesh, [rng.choice([R, Shard(0), Shard(1)]) for _ in shape])
            loss, softmax = impls.mesh_cross_entropy(
                logits, target, dim=dim, return_softmax=True, class_weight=weight, **options
            )
            loss.full_tensor().view(right.shape).backward(upstream)

            plan = infer(3, logits=placed, dim=dim, labels=labels, reduction=reduction)
            assert (loss.placements, softmax.placements, softmax.requires_grad) == (plan.loss, plan.softmax, False)
            torch.testing.assert_close(loss.full_tensor().view(right.shape), right)
            torch.testing.assert_close(softmax.full_tensor(), whole.softmax(dim))
            torch.testing.assert_close(logits.grad.full_tensor(), torch.autograd.grad(right, whole, upstream)[0])

    on_ranks(4, run)


def test_partial_logits_are_reduced_first(on_ranks):
    def run(rank):
        torch.manual_seed(0)
        parts, target = torch.randn(2, 3, 5, requires_grad=True), torch.tensor([0, 4, 2])
        mine = parts[rank].detach().requires_grad_()
        loss = impls.mesh_cross_entropy(DTensor.from_local(mine, mesh_of(2), [Partial()]), target, reduction="mean")
        loss.backward()
        right = F.cross_entropy(parts.sum(0), target)
        torch.testing.assert_close((loss.to_local(), mine.grad), (right, torch.autograd.grad(right, parts)[0][rank]))

    on_ranks(2, run)


@pytest.mark.parametrize(
    ("placed", "reduction", "count"),
    [
        ([Shard(0), Shard(1)], "none", 0),
        ([Shard(0), Shard(1)], "mean", 1),
        ([Shard(0), R], "sum", 1),
        ([R, R], "mean", 0),
        ([Shard(0), Shard(2)], "none", 1),
        ([Shard(0), Shard(2)], "mean", 2),
    ],
)
def test_the_number_of_collectives(on_ranks, placed, reduction, count):
    def run(rank):
        mesh = mesh_of(2, 2)
        logits = spread(torch.zeros(4, 4, 4), mesh, placed).requires_grad_()
        target = spread(torch.zeros(4, 4, dtype=torch.long), mesh, infer(3, logits=placed).target)
        groups = [torch.distributed.group.WORLD, *mesh.get_all_groups()]
        before = sum(group._get_sequence_number_for_group() for group in groups)
        impls.mesh_cross_entropy(logits, target, reduction=reduction).to_local().sum().backward()
        return sum(group._get_sequence_number_for_group() for group in groups) - before

    assert on_ranks(4, run) == [count] * 4


def test_a_bad_id_on_one_rank_raises_on_all_for_a_mean(on_ranks):
    def run(rank):
        logits = spread(torch.zeros(4, 4), mesh_of(2, 2), [Shard(0), Shard(1)])
        with pytest.raises(ValueError, match="class id 4"):
            impls.mesh_cross_entropy(logits, torch.tensor([0, 1, 2, 4]), reduction="mean")
        with pytest.raises(ValueError, match=r"must have shape \[4\] or \[4, 1\]"):
            impls.mesh_cross_entropy(logits, torch.tensor([0, 1]))

    on_ranks(4, run)
