"""The fused head by tiles of classes: which way it takes, how much it holds, and how exact its packed logits are."""

import contextlib
import functools
import math
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import conformance
import impls
from conformance.adapters import ours
from impls._core import linear_schedule, prologue
from impls._core.arguments import Keywords, LinearInputs
from tests.impls.head_memory import share_of_the_unfused
from tests.impls.rehearsal import as_if_on_a_gpu

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def on(gpu):
    return as_if_on_a_gpu() if gpu else contextlib.nullcontext()


def way(tokens, features, classes, dtype=BF16, gpu=True, trains=True, bias=None, **options):
    hidden, weight = (torch.zeros((), dtype=dtype).expand(rows, features) for rows in (tokens, classes))
    head = prologue.linear_head(
        hidden.requires_grad_(), weight.requires_grad_(trains), bias, group=None, start=None, total=None
    )
    with on(gpu):
        keywords = Keywords(**{"reduction": "mean"} | options)
        schedule = prologue.prepare(head, "target", torch.zeros(tokens).long(), keywords).schedule
    return "chunks" if schedule.single_pass else "kept" if schedule.keeps_logits else "again"


@pytest.mark.parametrize(
    ("sizes", "given", "expected"),
    [
        ((2048, 4096, 128256), {}, "kept"),
        ((8192, 4096, 128256), {}, "kept"),
        ((16384, 4096, 151936), {}, "chunks"),  # which are cut down to fit
        ((16384, 5120, 151936), {}, "chunks"),  # further, since the logits cannot be kept
        ((16384, 8192, 151936), {}, "again"),
        ((32768, 4096, 128256), {}, "chunks"),
        ((8192, 4096, 128256), {"trains": False}, "chunks"),  # with no sum of the weight's gradient
        ((16384, 4096, 128256), {"reduction": "none"}, "kept"),
        ((32768, 4096, 128256), {"reduction": "none"}, "again"),
        ((16384, 64, 65536), {"reduction": "none", "dtype": FP32, "gpu": False}, "again"),
        ((16384, 64, 65536), {"dtype": FP32, "gpu": False}, "chunks"),
        ((1024, 1024, 65536), {"gpu": False}, "kept"),
        ((2048, 4096, 128256), {"recompute": True}, "again"),
        ((2048, 4096, 128256), {"chunk_size": 256}, "chunks"),
        ((2048, 4096, 128256), {"chunk_size": 256, "reduction": "none"}, "again"),
        ((2048, 4096, 128256), {"softcap": 30.0}, "kept"),
        ((2048, 4096, 128256), {"label_smoothing": 0.1, "z_loss": 1e-4}, "kept"),
        ((64, 64, 3), {"bias": torch.zeros(3)}, "kept"),
        ((64, 64, 3), {"bias": torch.zeros(3), "label_smoothing": 0.1}, "again"),
        ((2048, 4096, 128256), {"softcap": 1000.0}, "again"),
        ((2048, 4096, 128256), {"softcap": 30.0, "dtype": FP16}, "again"),
        ((2048, 4096, 128256), {"with_entropy": True, "reduction": "none", "dtype": FP16}, "again"),
    ],
    ids=str,
)
def test_the_way(sizes, given, expected):
    assert way(*sizes, **given) == expected


def test_nothing_is_kept_where_no_backward_can_follow():
    with torch.no_grad():
        assert way(2048, 4096, 128256) == "again"


def head(tokens, features, classes, dtype):
    torch.manual_seed(0)
    hidden, weight = torch.randn(tokens, features), torch.randn(classes, features) / math.sqrt(features)
    return hidden.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), torch.randint(classes, (tokens,))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    ("gpu", "sizes", "most"),
    [
        (True, (2048, 4096, 128256), 0.55),
        (True, (8192, 4096, 128256), 0.55),
        (True, (8192, 4096, 50257), 0.55),
        (True, (128, 4096, 50257), 0.55),
        (True, (1024, 1024, 65536), 0.55),
        (False, (1024, 1024, 65536), 0.65),
        (False, (1024, 768, 16384), 0.65),
    ],
    ids=str,
)
def test_it_holds_about_half_of_the_unfused_logits_and_gradient(gpu, sizes, most, reduction):
    assert 0.5 <= share_of_the_unfused(sizes, BF16, gpu, reduction=reduction) <= most


@pytest.mark.parametrize("gpu", [False, True])
def test_beyond_the_cap_per_token_results_hold_under_a_twentieth_of_the_logits(gpu):
    assert 0 < 2 * share_of_the_unfused((16384, 64, 65536), FP32, gpu) <= 0.05


def errors(call, hidden, weight, target, **options):
    """Return the largest relative error in a token's row of the hidden gradient, and in a class's of the weight's."""
    wide = [each.detach().double().requires_grad_() for each in (hidden, weight)]
    right = torch.autograd.grad(call(*wide, target, **options), wide)
    got = torch.autograd.grad(call(hidden, weight, target, **options), (hidden, weight))
    return [float(((a - b).norm(dim=1) / b.norm(dim=1)).max()) for a, b in zip(got, right, strict=True)]


def log_probs(*arguments, **options):
    return impls.linear_log_probs(*arguments, **options).sum() * 64  # a loss scale


def entropy(*arguments, **options):
    return impls.linear_log_probs(*arguments, return_entropy=True, **options)[1].sum() * 64


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("call", [log_probs, entropy])
@pytest.mark.parametrize(("dtype", "softcap"), [(BF16, None), (BF16, 30.0), (FP16, None)], ids=str)
def test_packing_adds_under_one_rounding_at_confident_targets(dtype, softcap, call, gpu):
    """Here p is about 0.9998, so a ``p - 1`` from a 16-bit ``p`` would have no correct digit."""
    hidden, weight, target = head(48, 256, 600, dtype)
    with torch.no_grad():
        hidden.copy_(hidden / 4 + weight[target] * (15 / weight[target].square().sum(1, keepdim=True)))
    with on(gpu):
        kept, again = (errors(call, hidden, weight, target, softcap=softcap, recompute=each) for each in (False, True))
    assert all(own <= other + torch.finfo(dtype).eps / 2 for own, other in zip(kept, again, strict=True))


@pytest.mark.parametrize("options", [{}, {"chunk_size": 64}, {"softcap": 30.0}], ids=str)
def test_an_fp16_mean_with_no_loss_scale_does_not_underflow_in_the_products(options):
    hidden, weight, target = head(256, 256, 8000, FP16)
    hidden, weight = (hidden.detach() * 64).requires_grad_(), (weight.detach() / 64).requires_grad_()
    with as_if_on_a_gpu():
        mean = functools.partial(errors, impls.linear_cross_entropy, hidden, weight, target, reduction="mean")
        assert max(mean(**options)) < 0.01 < max(mean(recompute=True))  # the gradients are subnormal themselves


def test_a_chunk_size_bounds_a_tile_and_leaves_it_aligned():
    inputs = LinearInputs(torch.empty(0, 4096), torch.empty(128256, 4096, device="meta"), None)
    assert linear_schedule.tile_width(inputs, BF16, 32768, 512, on_cpu=False) == 1984


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_only_the_last_backward_overwrites_the_kept_logits(dtype, gpu):
    hidden, weight, target = head(10, 8, 300, dtype)
    with on(gpu):
        loss = impls.linear_cross_entropy(hidden, weight, target).sum()
        first, last = (torch.autograd.grad(loss, (hidden, weight), retain_graph=keep) for keep in (True, False))
    torch.testing.assert_close(last, first)


def agree_on_random_heads(backend, trials):
    """Hold the kept logits, with any options and tiles, to whole logits in fp64."""
    rng = random.Random(0)
    for _ in range(trials):
        dtype, classes, tile = (
            rng.choice([BF16, BF16, FP16, FP32]),
            rng.choice([5, 700, 3001]),
            rng.choice([64, 320, 2560]),
        )
        hidden, weight, target = head(rng.choice([1, 7]), 12, classes, dtype)
        size = rng.choice([classes, classes // 2])
        bias = (torch.randn(classes) * 3).round().add(rng.choice([0, 50])).to(dtype).requires_grad_()
        options = {"temperature": rng.choice([1.0, 0.4, torch.rand(len(target)) + 0.5]), "vocab_size": size}
        options |= {"softcap": rng.choice([None, 20.0]), "label_smoothing": rng.choice([0, 0.1])}
        options |= {"token_weight": torch.randn(len(target)), "return_predictions": rng.random() < 0.5}
        target = (target % size).masked_fill(torch.arange(len(target)) == 3, -100)
        with on(rng.random() < 0.5), mock.patch.object(linear_schedule, "tile_width", return_value=tile):
            got = impls.linear_cross_entropy(hidden, weight, target, bias=bias, backend=backend, **options)
            got = got if isinstance(got, tuple) else (got,)
            gradients = torch.autograd.grad(got[0].sum(), (hidden, weight, bias))
        wide = [each.detach().double().requires_grad_() for each in (hidden, weight, bias)]
        right = impls.vocab_parallel_cross_entropy(F.linear(*wide), target, backend="torch", **options)
        right = right if isinstance(right, tuple) else (right,)
        torch.testing.assert_close(got, right, rtol=1e-4, atol=1e-4, check_dtype=False)
        for own, exact in zip(gradients, torch.autograd.grad(right[0].sum(), wide), strict=True):
            assert (own - exact).norm() <= 2 * torch.finfo(dtype).eps * exact.norm() + 1e-4


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_any_tiles_and_options_agree_with_whole_logits(backend):
    agree_on_random_heads(backend, 60)


@contextlib.contextmanager
def _narrow_tiles_on_a_gpu(shard):
    def eleventh(inputs, *others):
        return max(1, len(inputs.weight) // 11)

    with as_if_on_a_gpu(), mock.patch.object(linear_schedule, "tile_width", eleventh):
        yield


def _in_narrow_tiles(name):
    function, declaration = ours.LOSSES[name]
    return conformance.adapter(name=name, context=_narrow_tiles_on_a_gpu, devices={"cpu"}, **declaration)(function)


linear, linear_log_probs = map(_in_narrow_tiles, ("linear", "linear_log_probs"))


@pytest.mark.slow
def test_the_suites_small_cases_conform_in_a_dozen_tiles():
    names = [f"{__name__}:{name}" for name in ("linear", "linear_log_probs")]
    report = conformance.check(
        names, level="quick", world_sizes=[2], k="w2 and not compiled", strict=True, device="cpu"
    )
    assert report.ok, str(report)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
def test_one_dynamic_graph_follows_the_tokens(recompute):
    torch._dynamo.reset()

    def call(*arguments):
        return impls.linear_log_probs(*arguments, recompute=recompute, return_predictions=True)

    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in ((40, "default"), (300, "fail_on_recompile")):
        hidden, weight, target = head(tokens, 24, 9000, BF16)
        with torch.compiler.set_stance(stance):
            got, right = compiled(hidden, weight, target), call(hidden, weight, target)
        torch.testing.assert_close(got, right)
        torch.testing.assert_close(*(torch.autograd.grad(each[0].sum(), (hidden, weight)) for each in (got, right)))


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_one_graph_needs_no_input_to_train(mode):
    def call(*arguments):
        in_chunks = impls.linear_cross_entropy(*arguments, reduction="mean", chunk_size=4)
        return in_chunks, impls.linear_cross_entropy(*arguments), impls.linear_log_probs(*arguments)

    arguments = [each.detach() for each in head(10, 8, 30, BF16)]
    with mode():
        torch.testing.assert_close(torch.compile(call, backend="eager", fullgraph=True)(*arguments), call(*arguments))
