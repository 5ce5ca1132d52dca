"""``reduce_tokens``, ``mean_over`` and ``ahead``, beside what the suite's ``batch`` layout judges."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh

import impls
from tests.impls.rehearsal import ends_in_a_device_assert
from tests.impls.test_next_token import BOUNDS, place, whole_step
from tests.marks import slow

VALUES, MASK = torch.tensor([[1.0, 2, 3], [6, math.nan, math.inf]]), torch.tensor([[1, 1, 1], [1, 0, 0]])


def plain_mean(values, mask, bounds, mean_over):
    pieces = [
        row[a:b][kept[a:b]] for row, kept in zip(values, mask, strict=True) for a, b in itertools.pairwise(bounds)
    ]
    means = [piece.mean()[None] for piece in pieces if len(piece)] if mean_over == "sequences" else pieces
    return torch.cat(means).mean(), len(torch.cat(means))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
@pytest.mark.parametrize(
    ("mean_over", "right", "weights"), [("tokens", 3, (1 / 4, 1 / 4)), ("sequences", 4, (1 / 6, 1 / 2))]
)
def test_the_two_means_and_a_masked_nan(dtype, mean_over, right, weights):
    values = VALUES.clone().requires_grad_()
    mean = impls.reduce_tokens(values, MASK.to(dtype), mean_over=mean_over)
    assert mean.item() == pytest.approx(right)
    torch.testing.assert_close(torch.autograd.grad(mean, values)[0], torch.tensor(weights)[:, None] * MASK)


@pytest.mark.parametrize("shape", [(2, 2, 1), slow((1, 4, 1)), slow((4, 1, 1))], ids=str)
def test_it_is_the_one_device_mean_under_every_choice(on_ranks, shape):
    def run(rank):
        mesh, (hidden, _, labels) = init_device_mesh("cpu", shape), whole_step()
        values, mask = hidden.sum(-1), labels != -100
        for order, combine, mean_over, bounds, is_counted in itertools.product(
            ("contiguous", "zigzag"), ("same", "sum", "mean"), ("tokens", "sequences"), (BOUNDS, [0, 16]), (False, True)
        ):
            right, count = plain_mean(values, mask, bounds, mean_over)
            tokens, _, placed = place(mesh, order, bounds)
            keywords = {name: placed[name] for name in ("dp_group", "sp_group", "order")}
            keywords |= {"cu_seqlens": placed["cu_seqlens"] if len(bounds) > 2 else None, "mean_over": mean_over}
            got = impls.reduce_tokens(
                values[tokens], mask[tokens], count=count if is_counted else None, combine=combine, **keywords
            )
            parts = [got.detach().clone(), torch.autograd.grad(got, values)[0]]
            for part in parts:
                dist.all_reduce(part)
            divisors = {"same": (4, 1), "sum": (1, 1), "mean": (4, 4)}[combine]
            torch.testing.assert_close(
                [part / each for part, each in zip(parts, divisors, strict=True)],
                [right.detach(), torch.autograd.grad(right, values)[0]],
            )

    on_ranks(4, run)


def test_rows_may_be_split_unevenly_without_documents(on_ranks):
    def run(rank):
        own = (each.split([1, 2], 1)[rank] for each in (VALUES, MASK))
        return float(impls.reduce_tokens(*own, sp_group=dist.group.WORLD, mean_over="sequences", combine="same"))

    assert on_ranks(2, run) == [4, 4]


@pytest.mark.parametrize("mean_over", ["tokens", "sequences"])
@pytest.mark.parametrize("positions", [0, 3])
def test_a_mean_of_nothing_is_nan_and_an_empty_micro_batch_adds_0(mean_over, positions):
    values, mask = torch.ones(2, positions, requires_grad=True), torch.zeros(2, positions).bool()
    mean = impls.reduce_tokens(values, mask, mean_over=mean_over)
    assert mean.isnan()
    assert not torch.autograd.grad(mean, values)[0].any()
    assert impls.reduce_tokens(values, mask, mean_over=mean_over, count=5) == 0


def test_a_16_bit_mean_is_summed_wide_and_a_kept_nan_shows():
    mean = impls.reduce_tokens(torch.full((1, 70000), 3.0, dtype=torch.float16), None, mean_over="sequences")
    assert (mean.dtype, mean.item()) == (torch.float32, 3)
    assert impls.reduce_tokens(VALUES, None).isnan()


def test_it_has_a_second_derivative():
    values = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: impls.reduce_tokens(x**3, MASK, mean_over="sequences") ** 2, values)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"mask": MASK[:, :1]}, ValueError, r"mask must have the shape of values, \[2, 3\], got \[2, 1\]"),
        ({"mask": MASK / 2}, ValueError, "only 0 and 1"),
        ({"values": MASK}, TypeError, "values must have dtype float"),
        ({"mean_over": "rows"}, ValueError, "'tokens' or 'sequences'"),
        ({"values": VALUES[..., None], "mask": None, "mean_over": "sequences"}, ValueError, "squeeze"),
        ({"count": -1}, ValueError, "count must be at least 0"),
        ({"mean_over": "sequences", "cu_seqlens": torch.tensor([0, 2])}, ValueError, "from 0 to 3"),
    ],
)
def test_bad_input_is_named(keywords, error, words):
    with pytest.raises(error, match=words):
        impls.reduce_tokens(**{"values": VALUES, "mask": MASK} | keywords)


@pytest.mark.parametrize(("bad", "words"), [("mask", "only 0 and 1"), ("cu_seqlens", "cu_seqlens must run from 0")])
def test_one_ranks_bad_input_is_an_error_on_all_or_on_a_gpu_an_assert(on_ranks, bad, words):
    def run(rank):
        given = {"mask": MASK, "cu_seqlens": torch.tensor([0, 3])}
        given[bad] = given[bad] * (1 + rank)
        keywords = {"dp_group": dist.group.WORLD, "mean_over": "sequences", "combine": "same", **given}
        with pytest.raises(ValueError, match=f"shard 1 of dp x sp: .*{words}"):
            impls.reduce_tokens(VALUES, **keywords)
        with ends_in_a_device_assert():
            impls.reduce_tokens(VALUES, **keywords)

    on_ranks(2, run)


@pytest.mark.parametrize("ahead", [1, 2, 3, 7, 8, 50])
def test_a_head_that_looks_ahead_has_its_own_labels_and_count(on_ranks, ahead):
    def run(rank):
        mesh, (hidden, weight, labels) = init_device_mesh("cpu", (1, 4, 1)), whole_step()
        for order, mean_over, bounds in itertools.product(
            ("contiguous", "zigzag"), ("tokens", "sequences"), (BOUNDS, [0, 16])
        ):
            target = torch.full_like(labels, -100)
            for start, stop in itertools.pairwise(bounds):
                target[:, start : max(start, stop - ahead)] = labels[:, start + ahead : stop]
            losses = F.cross_entropy(F.linear(hidden, weight).mT, target, reduction="none")
            right = plain_mean(losses, target != -100, bounds, mean_over)[0] if losses.any() else losses.sum() / 0
            tokens, _, keywords = place(mesh, order, bounds)
            keywords |= {"ahead": ahead, "mean_over": mean_over, "combine": "sum", "chunk_size": 3}
            got = impls.linear_next_token_cross_entropy(hidden[tokens], weight, labels[tokens], **keywords).detach()
            dist.all_reduce(got)
            torch.testing.assert_close(got, right, equal_nan=True)

    on_ranks(4, run)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"ahead": 0}, ValueError, "ahead must be at least 1"),
        ({"ahead": 2.0}, TypeError, "ahead must be an integer"),
        ({"ahead": None}, TypeError, "ahead must be an integer"),
        ({"ahead": 2, "shift": False}, ValueError, "shift=False"),
        ({"mean_over": "sequences", "class_weight": torch.ones(3)}, ValueError, "class_weight"),
    ],
)
def test_a_bad_keyword_of_the_next_token_loss_is_named(keywords, error, words):
    with pytest.raises(error, match=words):
        impls.next_token_cross_entropy(torch.zeros(1, 4, 3), torch.zeros(1, 4).long(), **keywords)


@pytest.mark.parametrize("keywords", [{"ahead": 2}, {"mean_over": "sequences"}])
def test_the_trainers_count_of_tokens_is_not_taken_for_another_divisor(keywords):
    logits, labels = torch.randn(2, 4, 3), torch.tensor([[0, 1, 2, 0], [1, -100, -100, 2]])
    loss = impls.CausalLMLoss(**keywords)
    torch.testing.assert_close(loss(logits, labels), impls.next_token_cross_entropy(logits, labels, **keywords))
    with pytest.raises(ValueError, match="num_items_in_batch"):
        loss(logits, labels, num_items_in_batch=4)
    right = impls.next_token_cross_entropy(logits, labels, num_tokens=7, **keywords)
    torch.testing.assert_close(loss(logits, labels, num_items_in_batch=4, num_tokens=7), right)


@pytest.mark.parametrize("keywords", [{"ahead": 2}, {"mean_over": "sequences"}])
@pytest.mark.parametrize("with_boundaries", [False, True])
def test_a_fused_model_keeps_the_documents_of_a_packed_batch_apart(keywords, with_boundaries):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes)).eval()
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_boundaries)
    batch = collate([{"input_ids": [5, 1, 7, 2]}, {"input_ids": [3]}, {"input_ids": list(range(11))}])
    logits, bounds = model(**batch).logits, torch.tensor([0, 4, 5, 16])
    right = impls.next_token_cross_entropy(logits, batch["labels"], cu_seqlens=bounds, num_tokens=19, **keywords)
    torch.testing.assert_close(impls.fuse_head(model, **keywords)(**batch, num_tokens=19).loss, right)
    ids = torch.tensor([[0, 1, 0, 1], [0, 1, 2, 0]])
    with pytest.raises(ValueError, match="packed differently"):
        model(input_ids=ids, position_ids=ids, labels=ids)
