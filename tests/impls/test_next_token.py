"""The losses of a training step on a mesh, beside what the suite's ``batch`` layout judges."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import impls
from tests.impls.rehearsal import as_if_on_a_gpu

ROWS, STEPS, CLASSES, BOUNDS = 4, 16, 7, [0, 8, 8, 16]
SHAPES = [(2, 2, 1), (2, 1, 2), (1, 2, 2)]


def whole_step():
    torch.manual_seed(0)
    hidden, weight = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((ROWS, STEPS, 3), (CLASSES, 3))
    )
    prompts = torch.arange(STEPS) < torch.tensor([[1], [3], [STEPS], [11]])
    return hidden, weight, torch.randint(CLASSES, (ROWS, STEPS)).masked_fill(prompts, -100)


def place(mesh, order, bounds):
    """This rank's rows, steps and classes, and the keywords that say so."""
    (dp, sp, tp), (row, step, column) = mesh.shape, mesh.get_coordinate()
    steps = torch.arange(STEPS).chunk(sp)[step]
    if order == "zigzag":
        pieces = [torch.arange(*ends).tensor_split(2 * sp) for ends in itertools.pairwise(bounds)]
        steps = torch.cat([each[at] for each in pieces for at in (step, -1 - step)])
    classes = torch.arange(CLASSES).chunk(tp)[column]
    keywords = dict(zip(("dp_group", "sp_group", "group"), mesh.get_all_groups(), strict=True))
    keywords |= {"order": order, "cu_seqlens": torch.tensor(bounds, dtype=torch.int32), "vocab_start": int(classes[0])}
    return (torch.arange(ROWS).chunk(dp)[row][:, None], steps), classes, keywords


def test_the_token_at_the_edge_is_not_lost(on_ranks):
    def run(rank):
        logits, labels = torch.tensor([[[0.0, 1], [2, 0], [0, 3], [1, 1]]]), torch.tensor([[0, 1, 1, 0]])
        own = logits.chunk(2, 1)[rank], labels.chunk(2, 1)[rank]
        return float(impls.next_token_cross_entropy(*own, group=None, sp_group=dist.group.WORLD))

    assert on_ranks(2, run) == pytest.approx([1.8296] * 2, abs=1e-4)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_both_forms_give_the_one_device_step_under_every_choice(on_ranks, shape):
    def run(rank):
        mesh, (hidden, weight, labels) = init_device_mesh("cpu", shape), whole_step()
        target = labels.roll(-1, 1).index_fill(1, torch.tensor(BOUNDS[1:]) - 1, -100)
        right = F.cross_entropy(F.linear(hidden, weight).flatten(0, 1), target.flatten())
        right_gradients, holders = torch.autograd.grad(right, (hidden, weight)), shape[0] * shape[1]
        choices = itertools.product(
            ("contiguous", "zigzag"), ("same", "sum", "mean"), (None, (target != -100).sum()), (False, True)
        )
        for order, combine, count, fused in choices:
            tokens, classes, keywords = place(mesh, order, BOUNDS)
            keywords |= {"combine": combine, "num_tokens": count}
            own = hidden[tokens], weight[classes]
            if fused:
                loss = impls.linear_next_token_cross_entropy(*own, labels[tokens], chunk_size=5, **keywords)
            else:
                loss = impls.next_token_cross_entropy(F.linear(*own), labels[tokens], **keywords)
            to_hidden, to_weight = torch.autograd.grad(loss, (hidden, weight))
            parts = [loss.detach() / shape[2], to_hidden / (shape[2] if fused else 1), to_weight]
            for part in parts:
                dist.all_reduce(part)
            divisors = {"same": (holders, 1, 1), "sum": (1, 1, 1), "mean": (holders,) * 3}[combine]
            got = [part / divisor for part, divisor in zip(parts, divisors, strict=True)]
            torch.testing.assert_close(got, [right, *right_gradients])

    on_ranks(4, run)


@pytest.mark.parametrize(
    ("shape", "keywords", "right"),
    [
        ((2, 2, 1), {}, (1, 1)),
        ((2, 2, 1), {"combine": "mean", "num_tokens": 9}, (1, 0)),
        ((1, 2, 2), {"combine": "mean"}, (2, 0)),
        ((2, 1, 2), {"combine": "sum", "reduction": "sum"}, (1, 0)),
    ],
)
def test_the_all_gathers_and_all_reduces_are_as_few_as_can_be(on_ranks, shape, keywords, right):
    def run(rank):
        tokens, classes, placed = place(init_device_mesh("cpu", shape), "zigzag", BOUNDS)
        hidden, weight, labels = whole_step()
        with torch.profiler.profile() as recorded:
            impls.next_token_cross_entropy(
                F.linear(hidden[tokens], weight[classes]), labels[tokens], **placed, **keywords
            ).backward()
        names = [event.name for event in recorded.events() if event.name.startswith("c10d::")]
        return sum("gather" in name for name in names), sum("gather" not in name for name in names)

    assert on_ranks(4, run) == [right] * 4


@pytest.mark.parametrize("fused", [False, True])
def test_one_ranks_bad_label_is_an_error_on_all_or_on_a_gpu_nan(on_ranks, fused):
    def run(rank):
        tokens, classes, keywords = place(init_device_mesh("cpu", (2, 1, 2)), "contiguous", BOUNDS)
        hidden, weight, labels = whole_step()
        labels[3, 13] = CLASSES
        own = (hidden[tokens], weight[classes]) if fused else (F.linear(hidden[tokens], weight[classes]),)
        function = impls.linear_next_token_cross_entropy if fused else impls.next_token_cross_entropy
        with pytest.raises(ValueError, match=f"shard 1 of dp x sp: target holds class id {CLASSES}"):
            function(*own, labels[tokens], **keywords)
        with as_if_on_a_gpu():
            assert function(*own, labels[tokens], **keywords).isnan()

    on_ranks(4, run)


@pytest.mark.parametrize(
    ("bounds", "words"),
    [
        ([0, 8], "from 0 to 16"),
        ([4, 16], "from 0 to 16"),
        ([0, 12, 4, 16], "not decrease"),
        ([0, 6, 16], "multiple of 4"),
    ],
)
def test_documents_that_do_not_fit_are_an_error_or_on_a_gpu_nan(on_ranks, bounds, words):
    def run(rank):
        inputs = torch.zeros(1, 8, 3), torch.zeros(1, 8, dtype=torch.long)
        keywords = {"group": None, "sp_group": dist.group.WORLD, "order": "zigzag", "cu_seqlens": torch.tensor(bounds)}
        with pytest.raises(ValueError, match=words):
            impls.next_token_cross_entropy(*inputs, **keywords)
        with as_if_on_a_gpu():
            assert impls.next_token_cross_entropy(*inputs, **keywords).isnan()

    on_ranks(2, run)


def test_one_group_in_two_roles_is_refused(on_ranks):
    def run(rank):
        with pytest.raises(ValueError, match="sp_group and dp_group must be different"):
            impls.next_token_cross_entropy(
                torch.zeros(1, 2, 3),
                torch.zeros(1, 2).long(),
                group=None,
                sp_group=dist.group.WORLD,
                dp_group=dist.group.WORLD,
            )

    on_ranks(2, run)


@pytest.mark.parametrize("num_tokens", [None, 0, torch.tensor(0)])
def test_a_step_with_nothing_to_learn_is_nan_with_no_gradient(num_tokens):
    hidden, weight, labels = whole_step()
    loss = impls.linear_next_token_cross_entropy(hidden, weight, labels.fill_(-100), num_tokens=num_tokens)
    assert loss.isnan()
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, (hidden, weight)))


def test_nothing_is_read_from_the_device():
    logits, labels = (
        torch.empty(2, 8, 5, device="meta", requires_grad=True),
        torch.empty(2, 8, dtype=torch.long, device="meta"),
    )
    with mock.patch.object(impls.library.torch_internals, "are_plain", return_value=True):
        loss = impls.next_token_cross_entropy(logits, labels, cu_seqlens=labels[0, :3], num_tokens=labels[0, 0])
        assert torch.autograd.grad(loss, logits)[0].shape == logits.shape


@pytest.mark.parametrize("placement", [None, Replicate(), Shard(1)], ids=["plain", "replicated", "by sequence"])
def test_the_fused_losses_take_an_uneven_dtensor_head(on_ranks, placement):
    def run(rank):
        mesh, (hidden, weight, labels) = init_device_mesh("cpu", (2,)), whole_step()
        bias = torch.randn(CLASSES, dtype=torch.float64, requires_grad=True)
        losses = [
            lambda h, w, b: impls.linear_cross_entropy(h, w, labels, bias=b, reduction="mean"),
            lambda h, w, b: impls.linear_next_token_cross_entropy(h, w, labels, bias=b),
            lambda h, w, b: sum(impls.linear_log_probs(h, w, labels, bias=b, return_entropy=True)).sum(),
            lambda h, w, b: impls.linear_distillation(h, w, h * 2, w, bias=b, reduction="sum"),
        ]
        spread = [hidden if placement is None else distribute_tensor(hidden, mesh, [placement])]
        spread += [distribute_tensor(each, mesh, [Shard(0)]) for each in (weight, bias)]
        for loss_of in losses:
            got, right = loss_of(*spread), loss_of(hidden, weight, bias)
            gradients = [getattr(each, "full_tensor", each.clone)() for each in torch.autograd.grad(got, spread)]
            torch.testing.assert_close([got, *gradients], [right, *torch.autograd.grad(right, (hidden, weight, bias))])

    on_ranks(2, run)


@pytest.mark.parametrize(("name", "placement"), [("tp", Shard(1)), ("dp", Shard(0))])
def test_a_head_that_is_sharded_in_another_way_is_refused(on_ranks, name, placement):
    def run(rank):
        hidden, weight, labels = whole_step()
        weight = distribute_tensor(weight, init_device_mesh("cpu", (2,), mesh_dim_names=(name,)), [placement])
        with pytest.raises(ValueError, match="only its classes may be sharded"):
            impls.linear_cross_entropy(hidden, weight, labels)

    on_ranks(2, run)


def test_the_mesh_and_sequence_losses_can_suit_a_trainer_that_averages(on_ranks):
    def run(rank):
        hidden, weight, labels = whole_step()
        logits = F.linear(hidden, weight).detach().requires_grad_()
        right = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        (gradient,) = torch.autograd.grad(right, logits)
        options = {"reduction": "mean", "combine": "mean"}

        spread = distribute_tensor(logits, init_device_mesh("cpu", (2, 2)), [Shard(0), Shard(2)])
        loss = impls.mesh_cross_entropy(spread, labels, **options).to_local()
        torch.testing.assert_close((loss, torch.autograd.grad(loss, spread)[0].full_tensor()), (right, 2 * gradient))
        own = logits[rank : rank + 1]
        loss = impls.vocab_sequence_parallel_cross_entropy(own, labels[rank : rank + 1], None, **options)
        torch.testing.assert_close((loss, torch.autograd.grad(loss, own)[0][0]), (right, 4 * gradient[rank]))

    on_ranks(4, run)


def test_the_stand_in_for_f_cross_entropy_takes_an_uneven_vocabulary(on_ranks):
    def run(rank):
        hidden, weight, labels = whole_step()
        logits = F.linear(hidden, weight).flatten(0, 1)
        function = impls.sharded_cross_entropy_wrapper_fn(None, vocab_start=4 * rank)
        torch.testing.assert_close(
            function(logits.chunk(2, 1)[rank], labels.flatten()), F.cross_entropy(logits, labels.flatten())
        )

    on_ranks(2, run)


def test_fsdps_own_shard_of_a_head_is_refused(on_ranks):
    def run(rank):
        hidden, _, labels = whole_step()
        head = fully_shard(torch.nn.Linear(3, CLASSES, dtype=hidden.dtype), mesh=init_device_mesh("cpu", (2,)))
        with pytest.raises(ValueError, match="Under FSDP"):
            impls.linear_next_token_cross_entropy(hidden, head.weight, labels)

    on_ranks(2, run)


def test_validate_finds_a_count_that_is_only_the_ranks_own(on_ranks):
    def run(rank):
        inputs = torch.zeros(1, 2 + rank, 3), torch.zeros(1, 2 + rank).long()
        keywords = {"group": None, "dp_group": dist.group.WORLD, "validate": True}
        assert impls.next_token_cross_entropy(*inputs, num_tokens=3, **keywords).isfinite()
        with pytest.raises(ValueError, match="num_tokens must match across ranks"):
            impls.next_token_cross_entropy(*inputs, num_tokens=1 + rank, **keywords)

    on_ranks(2, run)


def test_logits_may_be_an_uneven_dtensor(on_ranks):
    def run(rank):
        hidden, weight, labels = whole_step()
        logits = F.linear(hidden, weight).detach()
        top = logits.flip(-1).log_softmax(-1).topk(2)
        losses = [
            lambda x, **group: impls.next_token_cross_entropy(x, labels, **group),
            lambda x, **group: impls.vocab_parallel_log_probs(x, labels, **group),
            lambda x, **group: impls.vocab_parallel_entropy(x, **group),
            lambda x, **group: impls.vocab_parallel_distillation(x, x * 2, **group),
            lambda x, **group: impls.vocab_parallel_top_k_distillation(x, *top, **group),
        ]
        spread = distribute_tensor(logits, init_device_mesh("cpu", (2,)), [Shard(2)])
        for loss_of in losses:
            torch.testing.assert_close(loss_of(spread), loss_of(logits, group=None))

    on_ranks(2, run)
