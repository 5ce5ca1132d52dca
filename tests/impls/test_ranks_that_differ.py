"""Ranks whose arguments differ get an error on default settings, from the collectives that are sent anyway."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import impls
from tests.impls.rehearsal import as_if_on_a_gpu, ends_in_a_device_assert

TARGET = torch.tensor([[1, 3, 0, 2], [2, 0, 1, 1]])
TOP = torch.tensor([-0.5, -2.0]).expand(2, 4, 2), torch.tensor([3, 1]).expand(2, 4, 2)
CANDIDATES = torch.arange(4).expand(2, 4, 4)


def whole(shape=(2, 4)):
    torch.manual_seed(0)
    return torch.randn(*shape, 4, requires_grad=True)


def columns(logits):
    return logits.chunk(2, -1)[dist.get_rank()]


def rows():
    """This rank's half of a head whose logits are the hidden states."""
    return torch.eye(4).chunk(2)[dist.get_rank()]


def vocab(x, target=TARGET, **options):
    return impls.vocab_parallel_cross_entropy(columns(x), target, group=dist.group.WORLD, **options)


def mesh(x, target=TARGET, **options):
    logits = DTensor.from_local(columns(x), init_device_mesh("cpu", (2,)), [Shard(2)])
    return impls.mesh_cross_entropy(logits, target, **options).to_local()


def fused(x, target=TARGET, **options):
    return impls.linear_cross_entropy(x, rows(), target, group=dist.group.WORLD, **options)


def fused_mean(x, **options):
    return fused(x, **{"reduction": "mean", "chunk_size": 3} | options)


def next_token(x, target=TARGET, **options):
    return impls.next_token_cross_entropy(columns(x), target, group=dist.group.WORLD, **options)


def fused_next_token(x, target=TARGET, **options):
    return impls.linear_next_token_cross_entropy(x, rows(), target, group=dist.group.WORLD, **options)


def log_probs(x, target=TARGET, **options):
    return impls.vocab_parallel_log_probs(columns(x), target, group=dist.group.WORLD, **options)


def fused_log_probs(x, target=TARGET, **options):
    return impls.linear_log_probs(x, rows(), target, group=dist.group.WORLD, **options)


def sampled(x, **options):
    return log_probs(x, **{"candidates": CANDIDATES} | options)


def fused_sampled(x, **options):
    return fused_log_probs(x, **{"candidates": CANDIDATES} | options)


def ppo(x, target=TARGET, **options):
    return impls.FusedLinearForPPO(group=dist.group.WORLD)(x, rows(), target, **options)


def ppo_function(x, target=TARGET, temperature=1.0):
    return impls.FusedLinearForPPOFunction.apply(x, rows(), target, temperature, 512, dist.group.WORLD)


def entropy(x, **options):
    return impls.vocab_parallel_entropy(columns(x), group=dist.group.WORLD, **options)


def distillation(x, **options):
    return impls.vocab_parallel_distillation(columns(x), columns(x).detach() * 2, group=dist.group.WORLD, **options)


def fused_distillation(x, **options):
    return impls.linear_distillation(x, rows(), x.detach() * 2, rows(), group=dist.group.WORLD, **options)


def top_k(x, teacher=TOP, **options):
    return impls.vocab_parallel_top_k_distillation(columns(x), *teacher, group=dist.group.WORLD, **options)


CROSS_ENTROPIES = [vocab, mesh, fused, fused_mean, next_token, fused_next_token]
LOG_PROBS = [log_probs, fused_log_probs, sampled, fused_sampled]
DIVERGENCES = [distillation, fused_distillation, top_k]
WITH_A_TARGET = [*CROSS_ENTROPIES, *LOG_PROBS, ppo, ppo_function]
ALL = [*WITH_A_TARGET, entropy, *DIVERGENCES]
FUSED = [fused, fused_mean, fused_next_token, fused_log_probs, fused_sampled, ppo, ppo_function, fused_distillation]


def but(tensor, index, value):
    changed = tensor.clone()
    changed[index] = value
    return changed


KEPT = torch.ones(2, 4, dtype=torch.bool)
OF_TOKENS = "must be the same on every rank of group"
# The losses, an argument, its value on each rank, and the error's words, if they are not the argument's name.
DIFFERENCES = [
    (WITH_A_TARGET, "target", TARGET, but(TARGET, (1, 3), 3), "Is group the tensor-parallel group"),
    (WITH_A_TARGET, "target", TARGET, TARGET.flip(0), OF_TOKENS),
    ([*CROSS_ENTROPIES, *LOG_PROBS], "target", but(TARGET, (1, 2), -100), but(TARGET, (1, 3), -100), OF_TOKENS),
    (ALL, "temperature", 1.0, 0.999, None),
    (ALL, "temperature", torch.tensor(1.0), torch.tensor(2.0), None),
    (ALL, "temperature", KEPT.float(), but(KEPT.float(), (1, 2), 2), None),
    ([*CROSS_ENTROPIES, *LOG_PROBS, entropy, *DIVERGENCES], "softcap", None, 5.0, None),
    ([*CROSS_ENTROPIES, entropy, *DIVERGENCES], "vocab_size", 4, 3, None),
    ([*CROSS_ENTROPIES, *LOG_PROBS], "ignore_index", -100, -1, None),
    (CROSS_ENTROPIES, "label_smoothing", 0.0, 0.1, None),
    (CROSS_ENTROPIES, "z_loss", 0.0, 1e-4, None),
    (CROSS_ENTROPIES, "class_weight", torch.ones(4), torch.tensor([1.0, 1, 2, 1]), None),
    (CROSS_ENTROPIES, "class_weight", None, torch.full((4,), 2.0), None),
    ([*CROSS_ENTROPIES, *DIVERGENCES], "reduction", "mean", "sum", None),
    (LOG_PROBS, "return_entropy", False, True, None),
    (LOG_PROBS, "candidates", CANDIDATES, None, None),
    (LOG_PROBS, "candidates", CANDIDATES, but(CANDIDATES, (1, 3, 0), -1), None),
    ([entropy, *DIVERGENCES], "mask", but(KEPT, (0, 1), False), but(KEPT, (0, 2), False), None),
    (DIVERGENCES, "divergence", "forward_kl", "jsd", None),
    ([top_k], "top_k", "raw", "tail", None),
    ([top_k], "teacher", TOP, (TOP[0], but(TOP[1], (1, 3, 1), 2)), "top k of the whole vocabulary"),
    ([top_k], "teacher", TOP, (but(TOP[0], (1, 3, 1), -3), TOP[1]), OF_TOKENS),
    ([top_k], "teacher", TOP, (TOP[0].flip(-1), TOP[1].flip(-1)), OF_TOKENS),
    ([top_k], "teacher", TOP, (TOP[0], but(TOP[1], (1, 3, 1), 3)), "a class twice"),
    ([next_token, fused_next_token], "cu_seqlens", torch.tensor([0, 2, 4]), torch.tensor([0, 3, 4]), None),
    ([next_token, fused_next_token], "num_tokens", 10, 11, None),
    ([next_token, fused_next_token], "mean_over", "tokens", "sequences", None),
]


def is_refused_on_every_rank(call, words):
    with pytest.raises(ValueError, match=words):
        call()
    with ends_in_a_device_assert():
        call()


@pytest.mark.parametrize(
    ("losses", "name", "first", "second", "words"), DIFFERENCES, ids=[row[1] for row in DIFFERENCES]
)
def test_the_ranks_that_share_the_classes_must_agree(on_ranks, losses, name, first, second, words):
    def run(rank):
        for loss in losses:
            loss(whole(), **{name: first})
            is_refused_on_every_rank(lambda loss=loss: loss(whole(), **{name: (first, second)[rank]}), words or name)

    on_ranks(2, run)


def test_they_must_agree_on_the_order_of_the_token_axes(on_ranks):
    """Even if no target shows it."""

    def run(rank):
        shape = (4, 2) if rank else (2, 4)
        target = torch.zeros(shape, dtype=torch.long)
        for loss in (vocab, fused, fused_mean, log_probs):
            is_refused_on_every_rank(lambda loss=loss: loss(whole(shape), target=target), "the tokens' shape")
        for loss in (entropy, distillation, fused_distillation):
            is_refused_on_every_rank(lambda loss=loss: loss(whole(shape)), "the tokens' shape")

    on_ranks(2, run)


@pytest.mark.parametrize("loss", FUSED)
def test_they_must_agree_on_the_hidden_states_and_on_whether_those_get_a_gradient(on_ranks, loss):
    def run(rank):
        hidden = whole()
        is_refused_on_every_rank(lambda: loss(hidden.detach() if rank else hidden), "hidden.requires_grad")
        is_refused_on_every_rank(lambda: loss(but(hidden, (1, 2), rank)), "hidden must be the same on every rank")
        loss(hidden.bfloat16().float() if rank else hidden)

    on_ranks(2, run)


def test_they_must_agree_on_the_teachers_hidden_states(on_ranks):
    def run(rank):
        factors = whole(), rows(), but(whole(), (1, 2), rank), rows()
        is_refused_on_every_rank(lambda: impls.linear_distillation(*factors, group=dist.group.WORLD), "a teacher's")

    on_ranks(2, run)


def test_what_changes_no_result_may_differ(on_ranks):
    def run(rank):
        target = but(TARGET, (0, 1), -100)
        right = -F.cross_entropy(whole().mT, target, reduction="none")
        candidates = F.pad(but(CANDIDATES.roll(rank, -1), (0, 1), rank), (0, rank), value=-1)
        own = {"target": target.int() if rank else target, "temperature": but(KEPT.float(), (0, 1), rank)}
        own["backend"] = ("auto", "torch")[rank]
        for given in (own, own | {"candidates": candidates}):
            torch.testing.assert_close(log_probs(whole(), **given), right)
            torch.testing.assert_close(fused_log_probs(but(whole(), (0, 1), rank), **given), right)
        teacher = tuple(but(values, (0, 1), rank) for values in TOP)
        assert top_k(whole(), teacher, mask=target >= 0).isfinite().all()
        masks = {"mask": KEPT if rank else None, "dp_group": dist.group.WORLD, "combine": "same", "reduction": "mean"}
        assert impls.linear_distillation(whole(), torch.eye(4), whole(), torch.eye(4), group=None, **masks) == 0

    on_ranks(2, run)


def over_positions(x, **options):
    options = {"group": None, "sp_group": dist.group.WORLD, "combine": "mean", "num_tokens": 99} | options
    return impls.next_token_cross_entropy(x, TARGET, **options)


def over_zigzag(x, **options):
    return over_positions(x, order="zigzag", **options)


def over_rows(x, **options):
    return impls.next_token_cross_entropy(x, TARGET, group=None, dp_group=dist.group.WORLD, combine="same", **options)


def sequence(x, **options):
    return impls.vocab_sequence_parallel_cross_entropy(x, TARGET, dist.group.WORLD, **options)


def mesh_rows(x, **options):
    logits = DTensor.from_local(x, init_device_mesh("cpu", (2,)), [Shard(0)])
    return impls.mesh_cross_entropy(logits, TARGET.repeat(2, 1), reduction="mean", **options)


def sequence_mean(x, **options):
    options = {"sp_group": dist.group.WORLD, "mean_over": "sequences", "combine": "mean", "count": 99} | options
    return impls.reduce_tokens(x[..., 0], None, **options)


OVER_TOKENS = [over_positions, over_rows, sequence, mesh_rows]


@pytest.mark.parametrize(
    ("losses", "name", "first", "second"),
    [
        (OVER_TOKENS, "temperature", 1.0, 2.0),
        (OVER_TOKENS, "temperature", torch.tensor(1.0), torch.tensor(2.0)),
        (OVER_TOKENS, "label_smoothing", 0.0, 0.1),
        (OVER_TOKENS, "class_weight", torch.ones(4), torch.arange(4.0)),
        ([over_positions, sequence, mesh_rows, sequence_mean], "combine", "mean", "same"),
        ([over_positions, over_rows], "num_tokens", 20, 21),
        ([over_positions, over_rows], "ahead", 1, 2),
        ([over_positions, sequence_mean], "order", "contiguous", "zigzag"),
        ([over_positions, sequence_mean], "cu_seqlens", torch.tensor([0, 3, 8]), torch.tensor([0, 5, 8])),
        ([over_positions, over_zigzag, sequence_mean], "cu_seqlens", torch.tensor([0, 8]), torch.tensor([0, 4, 8])),
    ],
)
def test_ranks_with_other_tokens_compare_what_their_collectives_can_carry(on_ranks, losses, name, first, second):
    def run(rank):
        for loss in losses:
            loss(whole(), **{name: first})
            is_refused_on_every_rank(lambda loss=loss: loss(whole(), **{name: (first, second)[rank]}), name)

    on_ranks(2, run)


def test_one_deviant_rank_of_a_mesh_is_an_error_on_all(on_ranks):
    def run(rank):
        grid = init_device_mesh("cpu", (2, 2))
        tokens, classes = grid.get_all_groups()
        logits, target = whole()[..., :2], but(TARGET, (0, 2), 3) if rank == 3 else TARGET
        for role in ("dp_group", "sp_group"):
            options = {"group": classes, role: tokens, "combine": "same"}
            for own, words in (({"labels": target}, OF_TOKENS), ({"z_loss": float(rank == 3)}, "options")):
                given = {"labels": TARGET} | options | own
                is_refused_on_every_rank(lambda given=given: impls.next_token_cross_entropy(logits, **given), words)
        factors = whole() + (rank == 3), torch.eye(4)[:2], TARGET
        is_refused_on_every_rank(lambda: impls.linear_next_token_cross_entropy(*factors, **options), "hidden must be")
        spread = DTensor.from_local(logits, grid, [Shard(0), Shard(2)])
        rows = torch.cat([target, target])
        is_refused_on_every_rank(lambda: impls.mesh_cross_entropy(spread, rows, reduction="sum"), "the same target")

    on_ranks(4, run)


@pytest.mark.parametrize("on_a_gpu", [False, True])
def test_a_nan_among_the_logits_is_no_error_and_takes_no_collective(on_ranks, on_a_gpu):
    """A loss scaler needs the NaN, to skip the step."""

    def run(rank):
        with as_if_on_a_gpu() if on_a_gpu else contextlib.nullcontext():
            for loss in (fused_mean, over_rows, mesh_rows):
                sent = [dist.group.WORLD._get_sequence_number_for_group()]
                for logits in (whole(), but(whole(), (0, 0, 0), torch.nan)):
                    result = loss(logits)
                    sent.append(dist.group.WORLD._get_sequence_number_for_group())
                assert result.isnan()
                assert sent[2] - sent[1] == sent[1] - sent[0]

    on_ranks(2, run)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [fused_mean, fused_sampled, top_k, over_rows])
def test_one_dynamic_graph_compares_too(on_ranks, loss):
    def run(rank):
        torch.compiler.reset()
        compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
        torch.testing.assert_close(compiled(whole(), temperature=0.5), loss(whole(), temperature=0.5))
        with pytest.raises(ValueError, match=f"temperature={0.5 + rank}"):
            compiled(whole(), temperature=0.5 + rank)

    on_ranks(2, run)


@pytest.mark.slow
def test_a_graph_follows_integer_options_that_change(on_ranks):
    def run(rank):
        torch.compiler.reset()
        compiled = torch.compile(over_positions, fullgraph=True, backend="aot_eager")
        for ahead in (1, 2, 3):
            options = {"ahead": ahead, "ignore_index": -ahead, "num_tokens": 20 + ahead}
            torch.testing.assert_close(compiled(whole(), **options), over_positions(whole(), **options))
        with pytest.raises(ValueError, match=f"ahead={2 + rank}"):
            compiled(whole(), **options | {"ahead": 2 + rank})

    on_ranks(2, run)
