"""A fused model under DeepSpeed's ZeRO-3."""

import importlib.util
import os
from unittest import mock

import pytest
import torch

import impls
from tests.impls.test_lazy_logits import FUSED, REAL, Toy, step
from tests.impls.tiny_models import LORAS, ROW_IDS, ROW_LABELS, model_of, no_warning_from_fuse_head, with_lora
from tests.rank_pool import Ranks


@pytest.mark.parametrize("name", ["cap", "two caps"])
def test_a_hook_like_zero3s_leaves_the_head_fused_and_runs_before_its_gradient(name):
    before, events = (FUSED | REAL)[name], []

    class BeforeBackward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, output):
            return output.detach()

        @staticmethod
        def backward(ctx, gradient):
            events.append("gather")
            return gradient

    model = impls.fuse_head(Toy(before))
    model.head.pre_bwd_fn = BeforeBackward
    model.head.register_forward_hook(lambda head, given, logits: head.pre_bwd_fn.apply(logits))
    for parameter in model.head.parameters():
        parameter.register_post_accumulate_grad_hook(lambda parameter: events.append("gradient"))
    got, warned = step(model)
    torch.testing.assert_close(got, step(Toy(before))[0])
    assert (len(warned), events[0]) == (name in REAL, "gather")


def trained_by_zero3(model, rank):
    """Return the losses of three steps and of an evaluation, and the parameters afterwards."""
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
    config["zero_optimization"] = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.1)
    engine, losses = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0], []
    for row in range(rank, 6, 2):
        torch.manual_seed(0)  # for dropout
        losses.append(engine(input_ids=ROW_IDS[row, None], labels=ROW_LABELS[row, None]).loss)
        engine.backward(losses[-1])
        engine.step()
    engine.eval()
    with torch.no_grad():
        losses.append(engine(input_ids=ROW_IDS, labels=ROW_LABELS).loss)
    return losses, [deepspeed.utils.safe_get_full_fp32_param(each) for each in model.parameters() if each.requires_grad]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
def test_zero3_trains_a_fused_model_as_it_does_the_plain_one():
    def run(rank):
        os.environ.update(DS_ACCELERATOR="cpu", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        import deepspeed

        with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):  # which needs a compiler
            deepspeed.init_distributed(auto_mpi_discovery=False)
        for make_model in (
            lambda: model_of("llama"),
            lambda: model_of("gemma2"),  # whose head is tied
            lambda: with_lora(model_of("llama"), **LORAS["on the head"]),
        ):
            with no_warning_from_fuse_head():
                got = trained_by_zero3(impls.fuse_head(make_model()), rank)
            torch.testing.assert_close(got, trained_by_zero3(make_model(), rank), rtol=1e-4, atol=1e-5)

    ranks = Ranks(2)  # of their own, because DeepSpeed keeps its state in the process
    ranks.run(run)
    ranks.close()
