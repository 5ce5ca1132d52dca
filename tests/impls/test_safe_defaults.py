"""An argument whose right value a loss cannot know is an error if it is left out, and one that cannot be right too."""

import gc
import math
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import impls
from tests.impls.pair_cases import refuse_a_teacher_with_no_tail
from tests.impls.rehearsal import ends_in_a_device_assert

LOGITS, TARGET = torch.arange(4.0).expand(2, 3, 4), torch.zeros(2, 3, dtype=torch.long)
LOSS = 3.440190
TOP = LOGITS.log_softmax(-1).topk(2)
MEANS = {
    "next_token": lambda **given: impls.next_token_cross_entropy(LOGITS, TARGET, group=None, shift=False, **given),
    "fused": lambda **given: impls.linear_next_token_cross_entropy(
        LOGITS, torch.eye(4), TARGET, group=None, shift=False, **given
    ),
    "distillation": lambda **given: impls.vocab_parallel_distillation(
        LOGITS, -LOGITS, group=None, reduction="mean", **given
    ),
    "fused_distillation": lambda **given: impls.linear_distillation(
        LOGITS, torch.eye(4), -LOGITS, torch.eye(4), group=None, reduction="mean", **given
    ),
    "top_k": lambda **given: impls.vocab_parallel_top_k_distillation(
        -LOGITS, *TOP, group=None, reduction="mean", **given
    ),
    "reduce_tokens": lambda num_tokens=None, **given: impls.reduce_tokens(
        LOGITS[..., 1], None, count=num_tokens, **given
    ),
}
each_mean = pytest.mark.parametrize("mean", MEANS.values(), ids=MEANS)


@each_mean
@pytest.mark.parametrize("role", ["dp_group", "sp_group"])
def test_a_gradient_over_ranks_needs_combine(on_ranks, mean, role):
    def run(rank):
        with pytest.raises(ValueError, match=f"with {role}, pass combine=.*'mean' if it averages.* DDP"):
            mean(**{role: dist.group.WORLD})
        with torch.no_grad():
            torch.testing.assert_close(mean(**{role: dist.group.WORLD}), mean())

    on_ranks(2, run)


def test_per_token_losses_need_no_combine(on_ranks):
    def run(rank):
        losses = MEANS["next_token"](dp_group=dist.group.WORLD, reduction="none")
        torch.testing.assert_close(losses, torch.full((2, 3), LOSS))

    on_ranks(2, run)


@each_mean
@pytest.mark.parametrize("count", [0, 2, torch.tensor(5), torch.tensor([5.9]), torch.tensor(-6)])
def test_a_count_below_the_calls_own_is_an_error(mean, count):
    with pytest.raises(ValueError, match=r"must cover all micro-batches and all ranks.* has at least 6"):
        mean(num_tokens=count)
    with ends_in_a_device_assert("num_tokens"):
        mean(num_tokens=count)
    torch.testing.assert_close(mean(num_tokens=6), mean())


def test_the_count_may_be_of_sequences_or_of_class_weights():
    mean = MEANS["next_token"]
    assert mean(num_tokens=2, mean_over="sequences") == pytest.approx(LOSS)
    assert mean(num_tokens=3, class_weight=torch.full((4,), 0.5)) == pytest.approx(LOSS)
    assert mean(num_tokens=6, class_weight=torch.full((4,), 3.0)) == pytest.approx(3 * LOSS)
    for options in ({"mean_over": "sequences"}, {"class_weight": torch.tensor([1.0, 1, 1, 100])}):
        with pytest.raises(ValueError, match="num_tokens"):
            mean(num_tokens=1, **options)


def test_a_ranks_own_count_is_an_error_wherever_the_others_tokens_are_known(on_ranks):
    def run(rank):
        with pytest.raises(ValueError, match="at least 12"):
            MEANS["next_token"](dp_group=dist.group.WORLD, combine="same", num_tokens=6)
        with pytest.raises(ValueError, match="at least 10"):
            impls.next_token_cross_entropy(
                LOGITS, TARGET, group=None, sp_group=dist.group.WORLD, combine="mean", num_tokens=6
            )

    on_ranks(2, run)


WRAPPERS = [
    lambda: impls.sharded_cross_entropy(LOGITS, TARGET, None).mean(),
    lambda: impls.sharded_cross_entropy_wrapper_fn(None)(LOGITS, TARGET),
    lambda: impls.VocabParallelCrossEntropyLoss(None)(LOGITS, TARGET),
    lambda: impls.VocabParallelCrossEntropyLoss(SimpleNamespace(tp_group=None))(LOGITS, TARGET),
]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_none_is_a_wrappers_group_only_in_a_single_process(on_ranks, wrapper):
    def run(rank):
        with pytest.raises(ValueError, match=r"is None in a job of 2 ranks.*group\.WORLD.*group=None"):
            wrapper()

    on_ranks(2, run)
    assert wrapper() == pytest.approx(LOSS)


def identity_head():
    head = torch.nn.Linear(4, 4, bias=False)
    torch.nn.init.eye_(head.weight)
    return head


def fused(weight, **group):
    return impls.linear_cross_entropy(LOGITS.to(weight.dtype), weight, TARGET, reduction="mean", **group)


@pytest.mark.parametrize("group", [{}, {"group": None}], ids=str)
def test_whatever_comes_of_fsdps_shard_is_refused(on_ranks, group):
    def run(rank):
        head = fully_shard(identity_head(), mesh=init_device_mesh("cpu", (2,)))
        weights = [head.weight.to(torch.bfloat16), head.weight.detach(), head.state_dict()["weight"], head.weight * 1]
        del head
        gc.collect()
        for weight in weights:
            with pytest.raises(ValueError, match="may be FSDP's shard"):
                fused(weight, **group)
        with pytest.raises(ValueError, match="teacher_weight is a DTensor that may be FSDP's shard"):
            impls.linear_distillation(LOGITS, torch.eye(4)[:2], LOGITS, weights[1], group=None)

    on_ranks(2, run)


def test_a_head_that_is_known_to_be_tensor_parallel_is_taken_beside_fsdp(on_ranks):
    def run(rank):
        unnamed, named = (init_device_mesh("cpu", (2,), mesh_dim_names=names) for names in (None, ("tp",)))
        fully_shard(identity_head(), mesh=unnamed)
        first, second = (parallelize_module(identity_head(), mesh, ColwiseParallel()) for mesh in (unnamed, named))
        losses = fused(first.weight), fused(first.weight * 1, group=dist.group.WORLD), fused(second.weight * 1)
        shared = distribute_tensor(LOGITS, unnamed)
        losses += (impls.linear_cross_entropy(shared, first.weight * 1, TARGET, reduction="mean"),)
        assert [loss.item() for loss in losses] == pytest.approx([LOSS] * 4)

    on_ranks(2, run)


@pytest.mark.slow
def test_compiled_code_tells_the_two_apart(on_ranks):
    def run(rank):
        torch.compiler.reset()
        compiled = torch.compile(fused, backend="aot_eager")
        with pytest.raises(ValueError, match="may be FSDP's shard"):
            compiled(fully_shard(identity_head(), mesh=init_device_mesh("cpu", (2,))).weight)
        torch.compiler.reset()
        head = parallelize_module(
            identity_head(), init_device_mesh("cpu", (2,), mesh_dim_names=("tp",)), ColwiseParallel()
        )
        assert torch.compile(fused, backend="aot_eager", fullgraph=True)(head.weight).item() == pytest.approx(LOSS)

    on_ranks(2, run)


def test_a_ppo_ratio_is_not_moved_by_rounding():
    hidden, weight = torch.tensor([[1.0, 0]]).bfloat16(), torch.tensor([[13.125, 0], [8, 0], [0, 0]]).bfloat16()
    ids, right = torch.tensor([2]), F.log_softmax(torch.tensor([13.125, 8, 0]), 0)[2:]
    for head in (impls.FusedLinearForPPO(), impls.FusedLinearForPPOFunction.apply):
        torch.testing.assert_close(head(hidden, weight, ids)[0], right)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_reverse_kl_needs_a_tail_that_rounding_has_left(backend):
    refuse_a_teacher_with_no_tail(backend)


def test_a_lost_tail_on_one_rank_is_an_error_on_all(on_ranks):
    def run(rank):
        teacher = torch.tensor([[20.0 * rank, 0, 0, 0]]).log_softmax(-1).topk(1)
        options = {"divergence": "reverse_kl", "top_k": "tail", "reduction": "mean", "combine": "same"}
        options |= {"group": None, "dp_group": dist.group.WORLD}
        with pytest.raises(ValueError, match="needs the teacher's tail"):
            impls.vocab_parallel_top_k_distillation(torch.zeros(1, 4), *teacher, **options)
        with ends_in_a_device_assert():
            impls.vocab_parallel_top_k_distillation(torch.zeros(1, 4), *teacher, **options)

    on_ranks(2, run)


@pytest.mark.parametrize("classes", [2, 50, 5000])
@pytest.mark.parametrize("scale", [0.1, 1, 10])
def test_a_whole_teacher_that_was_rounded_to_bf16_is_still_one(classes, scale):
    torch.manual_seed(0)
    log_probs, ids = (torch.randn(200, classes) * scale).log_softmax(-1).bfloat16().float().topk(classes)
    assert math.isfinite(impls.vocab_parallel_top_k_distillation(torch.zeros(200, classes), log_probs, ids).sum())
