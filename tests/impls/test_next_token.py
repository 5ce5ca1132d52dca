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
from impls._core import shifting
from impls._core.arguments import Keywords, checked
from tests.impls.rehearsal import as_if_on_a_gpu, ends_in_a_device_assert
from tests.marks import slow_after, slow_but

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
    keywords["combine"] = "same"
    return (torch.arange(ROWS).chunk(dp)[row][:, None], steps), classes, keywords


def test_the_token_at_the_edge_is_not_lost(on_ranks):
    def run(rank):
        logits, labels = torch.tensor([[[0.0, 1], [2, 0], [0, 3], [1, 1]]]), torch.tensor([[0, 1, 1, 0]])
        own = logits.chunk(2, 1)[rank], labels.chunk(2, 1)[rank]
        return float(impls.next_token_cross_entropy(*own, group=None, sp_group=dist.group.WORLD, combine="same"))

    assert on_ranks(2, run) == pytest.approx([1.8296] * 2, abs=1e-4)


@pytest.mark.parametrize("shape", slow_but(SHAPES, [(2, 2, 1)]), ids=str)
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
    slow_after(
        2,
        [
            ((2, 2, 1), {}, (1, 1)),
            ((2, 2, 1), {"combine": "mean", "num_tokens": 99}, (1, 0)),
            ((1, 2, 2), {"combine": "mean"}, (2, 0)),
            ((2, 1, 2), {"combine": "sum", "reduction": "sum"}, (1, 0)),
        ],
    ),
)
def test_the_all_gathers_and_all_reduces_are_as_few_as_can_be(on_ranks, shape, keywords, right):
    def run(rank):
        tokens, classes, placed = place(init_device_mesh("cpu", shape), "zigzag", BOUNDS)
        hidden, weight, labels = whole_step()
        with torch.profiler.profile() as recorded:
            impls.next_token_cross_entropy(
                F.linear(hidden[tokens], weight[classes]), labels[tokens], **placed | keywords
            ).backward()
        names = [event.name for event in recorded.events() if event.name.startswith("c10d::")]
        return sum("gather" in name for name in names), sum("gather" not in name for name in names)

    assert on_ranks(4, run) == [right] * 4


@pytest.mark.parametrize("fused", [False, True])
def test_one_ranks_bad_label_is_an_error_on_all_or_on_a_gpu_an_assert(on_ranks, fused):
    def run(rank):
        tokens, classes, keywords = place(init_device_mesh("cpu", (2, 1, 2)), "contiguous", BOUNDS)
        hidden, weight, labels = whole_step()
        labels[3, 13] = CLASSES
        own = (hidden[tokens], weight[classes]) if fused else (F.linear(hidden[tokens], weight[classes]),)
        function = impls.linear_next_token_cross_entropy if fused else impls.next_token_cross_entropy
        with pytest.raises(ValueError, match=f"shard 1 of dp x sp: target holds class id {CLASSES}"):
            function(*own, labels[tokens], **keywords)
        with ends_in_a_device_assert():
            function(*own, labels[tokens], **keywords)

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
def test_documents_that_do_not_fit_are_an_error_or_on_a_gpu_an_assert(on_ranks, bounds, words):
    def run(rank):
        inputs = torch.zeros(1, 8, 3), torch.zeros(1, 8, dtype=torch.long)
        keywords = {"group": None, "sp_group": dist.group.WORLD, "order": "zigzag", "cu_seqlens": torch.tensor(bounds)}
        keywords["combine"] = "same"
        with pytest.raises(ValueError, match=words):
            impls.next_token_cross_entropy(*inputs, **keywords)
        with ends_in_a_device_assert():
            impls.next_token_cross_entropy(*inputs, **keywords)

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
                combine="same",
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
    with mock.patch.object(impls.kernels.library.torch_internals, "are_plain", return_value=True):
        loss = impls.next_token_cross_entropy(logits, labels, cu_seqlens=labels[0, :3], num_tokens=labels[0, 0])
        assert torch.autograd.grad(loss, logits)[0].shape == logits.shape


@pytest.mark.parametrize("placement", [None, Replicate(), Shard(1)], ids=["plain", "replicated", "by sequence"])
def test_the_fused_losses_take_an_uneven_dtensor_head(on_ranks, placement):
    def run(rank):
        mesh, (hidden, weight, labels) = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",)), whole_step()
        bias = torch.randn(CLASSES, dtype=torch.float64, requires_grad=True)
        losses = [
            lambda h, w, **b: impls.linear_cross_entropy(h, w, labels, **b, reduction="mean"),
            lambda h, w, **b: impls.linear_next_token_cross_entropy(h, w, labels, **b),
            lambda h, w, **b: sum(impls.linear_log_probs(h, w, labels, **b, return_entropy=True)).sum(),
            lambda h, w, **b: impls.linear_distillation(h, w, h * 2, w, **b, reduction="sum"),
        ]
        spread = [hidden if placement is None else distribute_tensor(hidden, mesh, [placement])]
        spread += [distribute_tensor(each, mesh, [Shard(0)]) for each in (weight, bias)]
        for loss_of in losses:
            got, right = loss_of(*spread[:2], bias=spread[2]), loss_of(hidden, weight, bias=bias, group=None)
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
        function = impls.sharded_cross_entropy_wrapper_fn(dist.group.WORLD, vocab_start=4 * rank)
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
        keywords = {"group": None, "dp_group": dist.group.WORLD, "validate": True, "combine": "same"}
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


def plain_loss(logits, labels, **keywords):
    return impls.next_token_cross_entropy(logits, labels, **{"group": None, "combine": "same"} | keywords)


def fused_loss(logits, labels, **keywords):
    return impls.linear_next_token_cross_entropy(
        logits, torch.eye(logits.shape[-1]), labels, **{"group": None, "combine": "same"} | keywords
    )


def hugging_face_loss(logits, labels, **keywords):
    return impls.causal_lm_loss(logits, labels, **{"combine": "same"} | keywords)


every_loss = pytest.mark.parametrize("loss", [plain_loss, fused_loss, hugging_face_loss])


def zeros(steps):
    return torch.zeros(1, steps, 3), torch.zeros(1, steps, dtype=torch.long)


@every_loss
def test_a_shift_needs_an_ignore_index(loss):
    logits, labels = torch.tensor([[[0.0, 1], [0, 9]]]), torch.tensor([[1, 1]])
    assert loss(logits, labels) == pytest.approx(0.3133, abs=1e-4)
    with pytest.raises(TypeError, match="ignore_index must be an integer, got None"):
        loss(logits, labels, ignore_index=None)
    shifted = {"shift_labels": labels} if loss is hugging_face_loss else {"shift": False}
    assert loss(logits, labels, ignore_index=None, **shifted) == pytest.approx(0.1567, abs=1e-4)


@every_loss
@pytest.mark.parametrize("role", ["group", "sp_group", "dp_group"])
def test_validate_finds_any_option_that_differs_over_any_group(on_ranks, loss, role):
    def run(rank):
        classes = 6 if role == "group" else 3
        differing = [
            ("temperature", (1.0, 2.0)),
            ("temperature", (torch.tensor(1.0), torch.tensor(2.0))),
            ("temperature", (1.0, torch.full((1, 4), 2.0))),
            ("label_smoothing", (0.0, 0.1)),
            ("softcap", (None, 5.0)),
            ("z_loss", (0.0, 0.1)),
            ("ignore_index", (-100, -1)),
            ("reduction", ("mean", "sum")),
            ("vocab_size", (2, 3)),
            ("class_weight", (torch.ones(classes), torch.arange(classes) + 1.0)),
            ("combine", ("same", "mean")),
            ("order", ("contiguous", "zigzag")),
        ]
        for name, values in differing:
            keywords = {role: dist.group.WORLD, "validate": True}
            assert loss(*zeros(4), **keywords, **{name: values[1]}).isfinite()
            with pytest.raises(ValueError, match=f"{name} must match across ranks"):
                loss(*zeros(4), **keywords, **{name: values[rank]})

    on_ranks(2, run)


@every_loss
def test_validate_lets_only_ranks_with_other_tokens_have_other_temperatures(on_ranks, loss):
    def run(rank):
        keywords = {"temperature": torch.full((1, 4), 1.0 + rank), "validate": True}
        for role in ("sp_group", "dp_group"):
            assert loss(*zeros(4), **keywords, **{role: dist.group.WORLD}).isfinite()
        with pytest.raises(ValueError, match="each token's temperature must match"):
            loss(*zeros(4), **keywords, group=dist.group.WORLD)

    on_ranks(2, run)


@every_loss
@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"validate": True}, "on rank 1: cu_seqlens must run from 0 to 2, .* from 0 to 3"),
        ({"validate": True, "combine": "sum", "reduction": "sum"}, "on rank 1: cu_seqlens must run from 0 to 2"),
        ({}, "shard 1 of dp x sp: cu_seqlens must run from 0"),
    ],
    ids=["validate", "validate and no all-reduce", "the all-reduce alone"],
)
def test_one_dp_ranks_bad_documents_are_an_error_on_all(on_ranks, loss, keywords, words):
    def run(rank):
        with pytest.raises(ValueError, match=words):
            loss(*zeros(2), dp_group=dist.group.WORLD, cu_seqlens=torch.tensor([0, 2 + rank]), **keywords)

    on_ranks(2, run)


@every_loss
def test_validate_raises_on_all_ranks_what_only_some_groups_can_see(on_ranks, loss):
    def run(rank):
        dp, other = init_device_mesh("cpu", (2, 2)).get_all_groups()
        keywords, (logits, labels) = {"dp_group": dp, "validate": True}, zeros(4)
        with pytest.raises(ValueError, match=r"labels must match across ranks, .* on rank 2, .* on rank 3"):
            loss(logits, labels + (rank == 3), group=other, **keywords)
        with pytest.raises(ValueError, match="the labels' shape must match"):
            loss(*zeros(4 + (rank == 3)), sp_group=other, **keywords)
        if loss is fused_loss:
            with pytest.raises(ValueError, match="chunk_size must match"):
                loss(logits, labels, group=other, chunk_size=2 + (rank == 3), **keywords)
            with pytest.raises(TypeError, match="on rank 3: recompute must be True or False"):
                loss(logits, labels, group=other, recompute="yes" if rank == 3 else False, **keywords)

    on_ranks(4, run)


@every_loss
@pytest.mark.parametrize("order", ["contiguous", "zigzag"])
@pytest.mark.parametrize("steps", [(4, 8), (4, 2), (4, 0)], ids=str)
def test_unequal_steps_are_an_error_or_on_a_gpu_an_assert(on_ranks, loss, order, steps):
    def run(rank):
        keywords = {"sp_group": dist.group.WORLD, "order": order}
        with pytest.raises(ValueError, match=rf"equally many positions, but hold \[{steps[0]}, {steps[1]}\]"):
            loss(*zeros(steps[rank]), **keywords)
        with ends_in_a_device_assert():
            loss(*zeros(steps[rank]), **keywords)

    on_ranks(2, run)


@every_loss
def test_an_odd_number_of_steps_in_zigzag_order_is_an_error_even_on_a_gpu(on_ranks, loss):
    def run(rank):
        keywords = {"sp_group": dist.group.WORLD, "order": "zigzag"}
        with pytest.raises(ValueError, match="equally many positions"):
            loss(*zeros(4 - rank), **keywords)
        with pytest.raises(ValueError, match="multiple of 4"):
            loss(*zeros(3), **keywords)
        with as_if_on_a_gpu(), pytest.raises(ValueError, match="two equal pieces"):
            loss(*zeros(3), **keywords)

    on_ranks(2, run)


@every_loss
def test_unequal_steps_in_one_row_are_an_error_on_the_other_rows_ranks_too(on_ranks, loss):
    def run(rank):
        dp, sp = init_device_mesh("cpu", (2, 2)).get_all_groups()
        with pytest.raises(
            ValueError, match="shard 2 of dp x sp: the ranks of sp_group must hold equally many positions"
        ):
            loss(*zeros(4 + (rank == 3)), dp_group=dp, sp_group=sp)

    on_ranks(4, run)


@pytest.mark.parametrize("zigzag", [False, True])
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_the_first_label_of_each_piece_is_all_that_a_shift_needs(ranks, zigzag):
    torch.manual_seed(0)
    options = checked(torch.empty(0), None, Keywords(ignore_index=-1))
    for _ in range(20):
        sizes = torch.randint(4, (4,)) * 2 * ranks if zigzag else torch.randint(4, (4 * ranks,))
        sizes[-1] += -sizes.sum() % ranks
        bounds = F.pad(sizes.cumsum(0), (1, 0))
        labels = torch.randint(-1, 9, (2, 3, int(bounds[-1])))
        ahead, right = int(torch.randint(1, 7, ())), torch.full_like(labels, -1)
        for start, stop in itertools.pairwise(bounds):
            right[..., start : max(start, stop - ahead)] = labels[..., start + ahead : stop]
        held = list(torch.arange(bounds[-1]).tensor_split(ranks))
        if zigzag:
            pieces = [torch.arange(*ends).tensor_split(2 * ranks) for ends in itertools.pairwise(bounds)]
            held = [torch.cat([each[at] for each in pieces for at in (rank, -1 - rank)]) for rank in range(ranks)]
        messages = torch.stack(
            [
                shifting.first_labels(labels[..., own], bounds, rank, ranks, zigzag, ahead, options)
                for rank, own in enumerate(held)
            ]
        )
        for rank, own in enumerate(held):
            target, count = shifting.shifted(labels[..., own], messages, bounds, rank, zigzag, ahead, options)
            assert torch.equal(target, right[..., own])
            assert count == (right != -1).sum()


@pytest.mark.slow
@pytest.mark.parametrize("loss", [plain_loss, fused_loss])
def test_one_graph_shifts_and_validates(on_ranks, loss):
    def run(rank):
        torch.compiler.reset()
        dp, sp = init_device_mesh("cpu", (2, 2)).get_all_groups()
        keywords = {"dp_group": dp, "sp_group": sp, "order": "zigzag", "validate": True}
        compiled = torch.compile(
            lambda *own, **given: loss(*own, **keywords, **given), fullgraph=True, backend="aot_eager"
        )
        own, bounds = (torch.randn(1, 4, 3), torch.randint(3, (1, 4))), torch.tensor([0, 4, 8])
        torch.testing.assert_close(compiled(*own, cu_seqlens=bounds), loss(*own, cu_seqlens=bounds, **keywords))
        with pytest.raises(ValueError, match="on rank 2: cu_seqlens must run from 0 to 8"):
            compiled(*own, cu_seqlens=bounds * (1 + rank // 2))

    on_ranks(4, run)
