import math
import random
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import impls

LOGITS, TARGET = torch.zeros(2, 3), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("changed", "error", "words"),
    [
        ({"logits": [[0.0]]}, TypeError, "logits must be a tensor"),
        ({"logits": LOGITS.long()}, TypeError, "logits must have dtype"),
        ({"logits": torch.zeros(2, 0)}, ValueError, "no classes"),
        ({"target": TARGET.float()}, TypeError, "int32 or int64"),
        ({"target": TARGET[:1]}, ValueError, r"logits is \[2, 3\], target is \[1\]"),
        ({"target": TARGET.to("meta")}, ValueError, "target is on meta"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing"),
        ({"label_smoothing": math.nan}, ValueError, "label_smoothing"),
        ({"reduction": "avg"}, ValueError, "reduction"),
        ({"temperature": 0}, ValueError, "temperature"),
        ({"temperature": torch.ones(3)}, ValueError, "shaped as the target"),
        ({"temperature": torch.tensor([1.0, -1])}, ValueError, "temperature must be positive"),
        ({"temperature": torch.ones(2, requires_grad=True)}, ValueError, "detach"),
        ({"softcap": -1}, ValueError, "softcap"),
        ({"softcap": 1e-50}, ValueError, "softcap must be between 1.2e-38 and 8.5e.37 for torch.float32"),
        ({"softcap": 1e50}, ValueError, "softcap must be between"),
        ({"temperature": 1e-50}, ValueError, "temperature must be between"),
        ({"temperature": 1e50}, ValueError, "temperature must be between"),
        ({"z_loss": "1"}, TypeError, "z_loss"),
        ({"class_weight": torch.ones(2)}, ValueError, "class_weight has 2 entries"),
        ({"vocab_size": 4}, ValueError, "vocab_size is 4"),
        ({"vocab_size": 1}, ValueError, "class id 1"),
        ({"vocab_start": 1}, ValueError, "gap at 0:1"),
        ({"temperature": torch.tensor([1.0, math.nan])}, ValueError, "temperature must be positive, got NaN"),
        ({"ignore_index": 2**63}, ValueError, "ignore_index must fit in 64 bits"),
        ({"ignore_index": 1.0}, TypeError, "ignore_index"),
        ({"group": "tp"}, TypeError, "ProcessGroup"),
        ({"backend": "cuda"}, ValueError, "backend must be one of"),
        ({"backend": "triton"}, ValueError, "TRITON_INTERPRET"),
    ],
)
def test_a_bad_argument_is_named(changed, error, words):
    with pytest.raises(error, match=words):
        impls.vocab_parallel_cross_entropy(**{"logits": LOGITS, "target": TARGET} | changed)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (lambda rank: {"vocab_start": 4 * rank}, "gap at 3:4"),
        (lambda rank: {"vocab_start": 2 * rank}, "overlap at 2"),
        (lambda rank: {"vocab_start": 3 * rank - 1}, "start at -1"),
        (lambda rank: {"logits": torch.zeros(2, 3 - rank)}, "pass each rank's own vocab_start"),
        (lambda rank: {"target": TARGET + 5 * rank}, "class id 6 on rank 1"),
        (lambda rank: {"class_weight": torch.ones(3), "label_smoothing": 0.1}, "class_weight has 3 entries"),
        (lambda rank: {"group": ...}, "so pass group="),
        (lambda rank: {"validate": True, "target": TARGET + rank}, "target must match across ranks"),
        (lambda rank: {"validate": True, "label_smoothing": 0.1 * rank}, "label_smoothing must match"),
        (lambda rank: {"validate": True, "logits": LOGITS[rank:], "target": TARGET[rank:]}, "token shape must"),
        (lambda rank: {"validate": True, "target": TARGET[rank:]}, "on rank 1: target must have the shape"),
    ],
)
def test_what_one_rank_has_wrong_raises_on_all_and_leaves_them_in_step(on_ranks, arguments, words):
    def run(rank):
        good = {"logits": LOGITS, "target": TARGET, "group": dist.group.WORLD}
        with pytest.raises(ValueError, match=words):
            impls.vocab_parallel_cross_entropy(**good | arguments(rank))
        return impls.vocab_parallel_cross_entropy(**good, reduction="mean", validate=True).item()

    assert on_ranks(2, run) == pytest.approx([math.log(6)] * 2)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.transpose(0, 1), lambda x: x[..., 1:]])
def test_inplace_backward_writes_the_gradient_over_the_logits(view):
    torch.manual_seed(0)
    leaf = torch.randn(3, 3, 5, requires_grad=True)
    logits, target = view(leaf * 1), torch.randint(4, (3, 3))
    (right,) = torch.autograd.grad(impls.vocab_parallel_cross_entropy(logits, target).sum(), logits)
    loss = impls.vocab_parallel_cross_entropy(logits, target, inplace_backward=True).sum()
    (got,) = torch.autograd.grad(loss, logits, retain_graph=True)
    assert got.data_ptr() == logits.data_ptr()
    assert torch.equal(got, right)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_inplace_backward_spares_logits_whose_rows_share_memory():
    row = torch.tensor([0.0, 1.0], requires_grad=True)
    impls.vocab_parallel_cross_entropy(row.expand(2, 2), TARGET, inplace_backward=True).sum().backward()
    assert row.tolist() == [0, 1]
    assert row.grad.tolist() == pytest.approx([-0.462117, 0.462117])


def test_any_permutation_of_any_leading_shape_matches_its_copy():
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(60):
        shape = [rng.randint(1, 3) for _ in range(rng.randint(1, 5))]
        logits = torch.randn(shape).permute(rng.sample(range(len(shape)), len(shape))).requires_grad_()
        target = torch.randint(logits.shape[-1], logits.shape[:-1])
        loss = impls.vocab_parallel_cross_entropy(logits, target, reduction="sum")
        right = F.cross_entropy(logits.reshape(-1, logits.shape[-1]), target.flatten(), reduction="sum")
        torch.testing.assert_close(
            (loss, torch.autograd.grad(loss, logits)), (right, torch.autograd.grad(right, logits))
        )


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("option", ["softcap", "temperature"])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [(torch.float32, 2.0**-126), (torch.float32, 2.0**126), (torch.float64, 1e-50), (torch.float64, 1e50)],
)
def test_the_most_extreme_divisors_that_are_accepted_are_applied(dtype, value, option, backend):
    logits = torch.tensor([[0.0, 1, -2], [2, 1, 0]], dtype=dtype)
    loss = impls.vocab_parallel_cross_entropy(logits, TARGET, backend=backend, **{option: value})
    scaled = logits.double() / value
    right = F.cross_entropy(value * scaled.tanh() if option == "softcap" else scaled, TARGET, reduction="none")
    torch.testing.assert_close(loss, right.to(dtype))


def test_an_ignored_row_may_hold_anything():
    logits = torch.tensor([[0.0, 1], [math.nan, 0], [-math.inf, -math.inf]], requires_grad=True)
    loss = impls.vocab_parallel_cross_entropy(logits, torch.tensor([0, -100, -100]), reduction="mean", z_loss=0.1)
    loss.backward()
    assert loss.isfinite()
    assert not logits.grad[1:].any()


@pytest.mark.filterwarnings("ignore:size_average")
def test_the_wrappers_match_cross_entropy(on_ranks):
    def run(rank):
        torch.manual_seed(0)
        whole, target, weight = torch.randn(5, 8), torch.tensor([0, 7, 2, 3, 4]), torch.rand(8)
        part = whole.chunk(2, -1)[rank]
        torch.testing.assert_close(
            impls.sharded_cross_entropy(part, target, dist.group.WORLD),
            F.cross_entropy(whole, target, reduction="none"),
        )
        function = impls.sharded_cross_entropy_wrapper_fn(dist.group.WORLD)
        for size_average in (None, True, False):
            for reduce in (None, True, False):
                arguments = target, weight, size_average, 2, reduce, "sum", 0.1
                torch.testing.assert_close(function(part, *arguments), F.cross_entropy(whole, *arguments))
        for ctx in (dist.group.WORLD, SimpleNamespace(tp_group=dist.group.WORLD)):
            module = impls.VocabParallelCrossEntropyLoss(ctx, class_weight=weight, ignore_index=2)
            torch.testing.assert_close(module(part, target), F.cross_entropy(whole, target, weight, ignore_index=2))

    on_ranks(2, run)
