"""What every fused loss shares: the default chunk, the check that the ranks work alike, and a forgotten group."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.profiler import profile

import impls
from impls._core import linear_agreement, linear_schedule
from impls._core.arguments import Keywords, checked
from tests.impls.rehearsal import as_if_on_a_gpu, ends_in_a_device_assert

TOKENS, CLASSES = 10, 8


def cross_entropy(hidden, weight, target, **options):
    return impls.linear_cross_entropy(hidden, weight, target, **{"reduction": "mean"} | options)


def next_token(hidden, weight, target, **options):
    return impls.linear_next_token_cross_entropy(hidden, weight, target, shift=False, **options)


def forward_kl(hidden, weight, target, **options):
    options = {"reduction": "mean", "mask": target >= 0} | options
    return impls.linear_distillation(hidden, weight, hidden.detach().flip(-1), weight.detach(), **options)


def jsd(hidden, weight, target, **options):
    return forward_kl(hidden, weight, target, divergence="jsd", **options)


def log_probs(hidden, weight, target, **options):
    return impls.linear_log_probs(hidden, weight, target, **options).sum()


def ppo(hidden, weight, target, chunk_size=None, **options):
    return impls.FusedLinearForPPO(chunk_size, ignore_index=-100, **options)(hidden, weight, target)[0].sum()


def ppo_function(hidden, weight, target, chunk_size=None, **options):
    return impls.FusedLinearForPPOFunction.apply(
        hidden, weight, target.clamp(min=0), 1.0, chunk_size, *options.values()
    )[0].sum()


MEANS = [cross_entropy, next_token, forward_kl, jsd]


def head(tokens=TOKENS, classes=CLASSES, dtype=torch.float32):
    """Three of the tokens are ignored."""
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 4).to(dtype).requires_grad_() for rows in (tokens, classes))
    return hidden, weight, torch.randint(classes, (tokens,)).index_fill(0, torch.tensor([1, 4, 5]), -100)


def shard(rank):
    hidden, weight, target = head()
    return hidden, weight.chunk(2)[rank], target


@pytest.mark.parametrize(
    ("tokens", "on_gpu"), [(0, 512), (2048, 512), (2049, 576), (8192, 2048), (16384, 4096), (10**6, 4096)]
)
def test_the_default_chunk(tokens, on_gpu):
    assert linear_schedule.default_chunk_size(tokens, on_cpu=False) == on_gpu
    assert linear_schedule.default_chunk_size(tokens, on_cpu=True) == 512


@pytest.mark.parametrize("tokens", [2048, 2049, 5000])
@pytest.mark.parametrize("loss", MEANS)
def test_a_gpus_buffers_for_logits_are_at_most_half_of_the_unfused_ones(loss, tokens):
    classes = 192
    buffers, making = [], impls._core.products.buffer

    def counted(*arguments):
        buffers.append(making(*arguments))
        return buffers[-1]

    with as_if_on_a_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(impls._core.products, "buffer", counted)
        result = loss(*head(tokens, classes, torch.bfloat16))
        forward = sum(buffer.untyped_storage().nbytes() for buffer in buffers)
        result.backward()
    backward = sum(buffer.untyped_storage().nbytes() for buffer in buffers) - forward
    unfused = tokens * classes * 2 * (3 if loss in (forward_kl, jsd) else 2)  # logits, their gradient, and a teacher's
    assert 0 < max(forward, backward) <= unfused / 2


@pytest.mark.parametrize("loss", MEANS)
def test_uneven_and_empty_shards_agree_on_the_default_chunk(on_ranks, loss):
    def run(rank):
        hidden, weight, target = head(2300)
        right = loss(hidden, weight, target, group=None)
        found = []
        for cut in (1, CLASSES):
            own = {"group": dist.group.WORLD, "vocab_start": cut * rank}
            with as_if_on_a_gpu():
                found.append(loss(hidden, weight.tensor_split([cut])[rank], target, **own))
        torch.testing.assert_close(found, [right, right])

    on_ranks(2, run)


DIFFERENCES = [
    *((loss, "chunk_size", (3, 4), "3 on rank 0, 4 on rank 1") for loss in MEANS),
    *((loss, "chunk_size", (2, None), "2 on rank 0, None on rank 1") for loss in MEANS[:2]),
    *((loss, "chunk_size", (2, None), "2 on rank 0, 512 on rank 1") for loss in MEANS[2:]),
    *((loss, "recompute", (False, True), "False on rank 0, True on rank 1") for loss in MEANS),
    *((loss, "skip_ignored", (True, False), "True on rank 0, False on rank 1") for loss in [*MEANS, log_probs]),
]


@pytest.mark.parametrize(("loss", "name", "values", "words"), DIFFERENCES)
def test_a_schedule_that_differs_raises_on_every_rank(on_ranks, loss, name, values, words):
    def run(rank):
        options = {"group": dist.group.WORLD, "chunk_size": 4}
        with pytest.raises(ValueError, match=f"^{name}.* must match across ranks, but differs: {words}"):
            loss(*shard(rank), **options | {name: values[rank]})
        torch.testing.assert_close(loss(*shard(rank), **options), loss(*head(), group=None))  # they are still in step

    on_ranks(2, run)


@pytest.mark.parametrize("loss", [*MEANS, log_probs, ppo])
def test_so_does_a_count_of_ignored_tokens_that_differs(on_ranks, loss):
    def run(rank):
        hidden, weight, target = shard(rank)
        target[: TOKENS * rank] = -100
        with pytest.raises(ValueError, match=r"tokens that are not ignored must match .* 7 on rank 0, 0 on rank 1"):
            loss(hidden, weight, target, group=dist.group.WORLD)

    on_ranks(2, run)


@pytest.mark.parametrize(
    ("loss", "name", "values"),
    [
        *((loss, "chunk_size", (16, 32)) for loss in MEANS),
        *((loss, "recompute", (False, True)) for loss in MEANS),
        *((loss, "skip_ignored", (True, False)) for loss in [cross_entropy, next_token, forward_kl, log_probs]),
    ],
)
def test_on_a_gpu_it_is_an_assert_on_every_rank(on_ranks, loss, name, values):
    """In one chunk, so that the ranks have no later all-gather to differ in."""

    def run(rank):
        with ends_in_a_device_assert():
            loss(*shard(rank), group=dist.group.WORLD, **{name: values[rank]})

    on_ranks(2, run)


def test_on_a_gpu_the_check_reads_nothing_on_the_host():
    gathered = torch.empty(2, 20, dtype=torch.float64, device="meta")
    options = checked(gathered, None, Keywords())
    assert linear_agreement.without_schedules.body(gathered, 4, 11, options).shape == (22,)


@pytest.mark.parametrize(
    ("loss", "options"),
    [*((loss, {"recompute": True}) for loss in MEANS), (log_probs, {}), (ppo, {}), (ppo_function, {})],
)
def test_chunks_may_differ_where_no_collective_follows_from_them(on_ranks, loss, options):
    def run(rank):
        found = loss(*shard(rank), chunk_size=3 + rank, group=dist.group.WORLD, **options)
        torch.testing.assert_close(found, loss(*head(), group=None))

    on_ranks(2, run)


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "options"), [(cross_entropy, {}), (jsd, {}), (jsd, {"recompute": True})])
def test_one_dynamic_graph_follows_the_tokens_and_keeps_the_check(on_ranks, loss, options):
    def run(rank):
        torch._dynamo.reset()
        group = dist.group.WORLD
        function = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(linear_schedule, "LARGEST_CPU_CHUNK", linear_schedule.LARGEST_GPU_CHUNK)
            for tokens, stance in ((2100, "default"), (3000, "fail_on_recompile")):
                hidden, weight, target = head(tokens, 12)
                own = weight.detach().chunk(2)[rank].clone().requires_grad_()
                with torch.compiler.set_stance(stance), profile(record_shapes=True) as recorded:
                    found = function(hidden, own, target, group=group, **options)
                rows = {event.input_shapes[0][0] for event in recorded.events() if event.name == "aten::mm"}
                assert linear_schedule.default_chunk_size(tokens, on_cpu=False) in rows
                right = loss(hidden, weight, target, group=None)
                torch.testing.assert_close(found, right)
                torch.testing.assert_close(torch.autograd.grad(found, hidden), torch.autograd.grad(right, hidden))
        with pytest.raises(ValueError, match=r"^recompute.* must match across ranks"):
            function(*shard(rank), group=group, recompute=rank == 0)

    on_ranks(2, run)


@pytest.mark.parametrize("loss", [*MEANS, log_probs])
def test_a_forgotten_group_is_an_error_in_a_job_of_several_ranks(on_ranks, loss):
    def run(rank):
        with pytest.raises(ValueError, match=r"has 2 ranks, so pass group=.*or None if .* the weight are whole"):
            loss(*shard(rank))
        return loss(*head(), group=None).item()

    assert on_ranks(2, run) == pytest.approx([loss(*head()).item()] * 2)


@pytest.mark.parametrize("loss", [ppo, ppo_function])
def test_the_ppo_head_is_whole_unless_it_has_a_group_as_in_verl(on_ranks, loss):
    def run(rank):
        with warnings.catch_warnings(action="error"):
            return loss(*head()).item()

    assert on_ranks(2, run) == pytest.approx([loss(*head()).item()] * 2)


@pytest.mark.parametrize("loss", [cross_entropy, next_token, forward_kl, log_probs, ppo])
def test_a_dtensor_weight_needs_no_group(on_ranks, loss):
    def run(rank):
        hidden, weight, target = head()
        sharded = distribute_tensor(weight.detach(), init_device_mesh("cpu", (2,), mesh_dim_names=("tp",)), [Shard(0)])
        torch.testing.assert_close(loss(hidden, sharded, target), loss(hidden, weight, target, group=None))

    on_ranks(2, run)
