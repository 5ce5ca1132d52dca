"""Thirty faulty losses. Each overrides one step of a correct one."""

import weakref

import torch
import torch.distributed as dist

from . import correct
from .correct import fault


@torch.compiler.assume_constant_result
def _count_true(mask):
    return int(mask.sum().item())


@fault(correct.VOCAB)
class vocab_padding_mask_cached_per_shard(correct.Vocab):
    """The padding mask is cached by shard range but not by vocab_size, so it is stale once tokens are added."""

    masks = {}

    def real_columns(self, shard, vocab_size):
        key = (shard.start, shard.stop, shard.total, str(shard.device))
        if key not in self.masks:
            with torch.inference_mode(False):
                self.masks[key] = super().real_columns(shard, vocab_size)
        return self.masks[key]


@fault(correct.VOCAB)
class vocab_online_softmax_masked_prefix(correct.Vocab):
    """The online softmax guards -inf only in its first 4096-column block, so a longer masked prefix gives NaN."""

    def sum_exp(self, x, m, e):
        if x.shape[1] <= 4096:
            return e.sum(-1)
        first, *rest = x.split(4096, -1)
        top = first.detach().amax(-1)
        se = (first - torch.where(top.isneginf(), 0, top)[:, None]).exp().sum(-1)
        for block in rest:
            new = torch.maximum(top, block.detach().amax(-1))
            se = se * (top - new).exp() + (block - new[:, None]).exp().sum(-1)
            top = new
        return se * (top - m).exp()


@fault(correct.VOCAB)
class vocab_eval_path_drops_z_loss(correct.Vocab):
    """The forward-only path, taken when no gradient is needed, leaves out the z-loss."""

    def z_term(self, lse, z):
        return super().z_term(lse, z) if lse.requires_grad else 0


@fault(correct.VOCAB)
class vocab_minus_100_always_ignored(correct.Vocab):
    """-100 stays ignored when another ignore_index is given, so that out-of-range id silently gets loss 0."""

    def kept(self, target, ignore_index):
        return (target != -100) & (target != ignore_index)


@fault(correct.VOCAB)
class vocab_softcap_through_sigmoid(correct.Vocab):
    """tanh is written 2*sigmoid(2x)-1, which cancels for logits far below the cap."""

    def cap(self, x, c):
        return c * (2 * torch.sigmoid(2 * (x / c)) - 1)


@fault(correct.VOCAB)
class vocab_tiny_upstream_rows_skipped(correct.Vocab):
    """Backward skips masked rows by isclose(grad, 0), which also drops real upstream gradients under 1e-8."""

    def finish(self, loss):
        return correct.MapGrad.apply(loss, lambda g: torch.where(torch.isclose(g, torch.zeros_like(g)), 0, g))


@fault(correct.VOCAB_WEIGHTED)
class vocab_weighted_smoothing_autocast_matmul(correct.Vocab):
    """The class-weighted smoothing term is a matmul, which autocast silently runs in 16 bits."""

    def weighted_sum(self, s, w):
        return (s @ w[:, None]).squeeze(-1).to(s.dtype)


@fault(correct.VOCAB_WEIGHTED, conventions={"all_ignored": "zero"})
class vocab_mean_denominator_clamped_to_one(correct.Vocab):
    """The mean's denominator is clamped to 1 against empty batches, which is wrong when class weights sum to less."""

    def mean(self, summed, count):
        return summed / count.clamp(min=1)


@fault(correct.VOCAB_WEIGHTED)
class vocab_class_weight_total_memoised(correct.Vocab):
    """The class weights' sum is memoised per tensor object, so it is stale after they are updated in place."""

    last = [lambda: None, None]

    def weight_total(self, class_weight, dtype):
        if self.last[0]() is not class_weight:
            self.last[:] = weakref.ref(class_weight), class_weight.double().sum().item()
        return self.last[1]


@fault(correct.SEQUENCE)
class sequence_masked_shard_times_zero(correct.Sequence):
    """A rank with only ignored tokens returns logits.sum(-1) * 0 to keep the graph, which is NaN on non-finite
    logits."""

    def local(self, logits, target, **options):
        if not self.kept(target, options.get("ignore_index", -100)).any():
            return logits.to(correct.acc_dtype(logits)).sum(-1) * 0
        return super().local(logits, target, **options)


@fault(correct.SEQUENCE)
class sequence_guesses_batch_first_labels(correct.Sequence):
    """Labels shaped [B, S] are detected by shape and transposed, which misfires when local steps equal the batch
    size."""

    def local(self, logits, target, **options):
        if logits.ndim == 3 and target.shape == (logits.shape[1], logits.shape[0]):
            target = target.T
        return super().local(logits, target, **options)


@fault(correct.SEQUENCE)
class sequence_split_sizes_cached_by_length(correct.Sequence):
    """The ranks' step counts are exchanged once per total length, so another split of that length is misassembled."""

    known = {}

    def sizes(self, steps, shard):
        key = (shard.group, shard.total)
        if key not in self.known:
            self.known[key] = super().sizes(steps, shard)
        return self.known[key]


@fault(correct.SEQUENCE)
class sequence_eval_reuses_gather_buffer(correct.Sequence):
    """Without gradients the result is a persistent gather buffer, which the next evaluation call overwrites."""

    buffer = [None]

    def output(self, loss, shard):
        if loss.requires_grad:
            return None
        shape, old = (shard.total, *loss.shape[1:]), self.buffer[0]
        if old is None or (old.shape, old.dtype, old.device) != (shape, loss.dtype, loss.device):
            with torch.inference_mode(False):
                self.buffer[0] = torch.empty(shape, dtype=loss.dtype, device=loss.device)
        return self.buffer[0].detach()


@fault(correct.SEQUENCE, traced=True)
class sequence_compile_bakes_token_count(correct.Sequence):
    """A graph break at the token count's .item() was removed by assume_constant_result, so compiled means keep the
    first count."""

    def count(self, target, classes, dtype, options):
        if options.get("class_weight") is not None:
            return super().count(target, classes, dtype, options)
        kept = _count_true(target != options.get("ignore_index", -100))
        return torch.full((), kept, dtype=dtype, device=target.device)


@fault(correct.SEQUENCE)
class sequence_reduction_drops_infinite_tokens(correct.Sequence):
    """Mean and sum zero out infinite token losses (a target masked to -inf) to keep the step alive, hiding them."""

    def forward(self, logits, target, shard, reduction="none", **options):
        self.reduced = reduction != "none"
        return super().forward(logits, target, shard, reduction, **options)

    def local(self, logits, target, **options):
        loss = super().local(logits, target, **options)
        return torch.where(loss.isinf(), 0, loss) if self.reduced else loss


@fault(correct.LINEAR)
class linear_weight_upcast_inside_chunk_loop(correct.Linear):
    """The weight is upcast per 256-token chunk, so autograd accumulates its gradient across chunks in 16 bits."""

    def chunk(self, weight):
        return 256 if weight.element_size() == 2 else super().chunk(weight)

    def upcast(self, weight, dtype):
        return weight


@fault(correct.LINEAR)
class linear_gradient_filter_drops_small_tiles(correct.Linear):
    """Backward skips each full 128-class tile whose probabilities are all under 2^-12 of the top one, losing the
    tail's gradient."""

    def exp(self, s):
        e, tiles = s.exp(), s.shape[1] // 128
        if not tiles:
            return e
        skip = torch.zeros_like(e, dtype=torch.bool)
        small = e[:, : tiles * 128].reshape(len(e), tiles, 128).amax(-1) < 2.0**-12
        skip[:, : tiles * 128] = small.repeat_interleave(128, -1)
        return torch.where(skip, e.detach(), e)


@fault(correct.LINEAR)
class linear_fp32_weight_copy_keyed_on_version(correct.Linear):
    """The fp32 copy of a 16-bit weight is refreshed on _version, which an optimiser writing through .data doesn't
    bump."""

    last = [lambda: None, None, None]

    class Use(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, copy):
            ctx.dtype = weight.dtype
            return copy.view_as(copy)

        @staticmethod
        def backward(ctx, g):
            return g.to(ctx.dtype), None

    def upcast(self, weight, dtype):
        if weight.dtype == dtype or weight.is_inference() or torch.is_inference_mode_enabled():
            return weight.to(dtype)
        if self.last[0]() is not weight or self.last[1] != (weight._version, dtype):
            self.last[:] = weakref.ref(weight), (weight._version, dtype), weight.detach().to(dtype)
        return self.Use.apply(weight, self.last[2])


@fault(correct.LINEAR)
class linear_frozen_head_skips_wait(correct.Linear):
    """The hidden gradient's async all-reduce is waited for only in the branch that computes the weight gradient."""

    def product_grads(self, g, h, w, group, need_h, need_w):
        gh = gw = work = None
        if need_h:
            gh = (g @ w).contiguous()
            work = dist.all_reduce(gh, group=group, async_op=True)
        if need_w:
            gw = g.T @ h
            if work is not None:
                work.wait()
        return gh, gw


@fault(correct.LINEAR)
class linear_split_k_drops_tail(correct.Linear):
    """Wide hidden states are multiplied in D // 2048 slabs, dropping the remainder for widths such as 2880 or
    5120."""

    def product(self, h, w):
        if h.shape[1] <= 2048:
            return h @ w.T
        slabs = [slice(k * 2048, (k + 1) * 2048) for k in range(h.shape[1] // 2048)]
        return sum(h[:, k] @ w[:, k].T for k in slabs)


@fault(correct.LINEAR)
class linear_chunk_size_from_local_vocab(correct.Linear):
    """The token chunk is a memory budget over the LOCAL vocabulary, so uneven shards issue different collectives
    on large batches."""

    def chunk(self, weight):
        return max(1, 2**22 // max(1, weight.shape[0]))


@fault(correct.LINEAR)
class linear_leaks_matmul_precision(correct.Linear):
    """It turns TF32 matmuls off for an exact head and never restores the caller's setting."""

    def product(self, h, w):
        if torch.get_float32_matmul_precision() != "highest":
            torch.set_float32_matmul_precision("highest")
        return h @ w.T


@fault(correct.LINEAR_RL)
class linear_token_temperature_not_offset(correct.LinearRL):
    """Every 4096-token chunk reads the per-token temperatures from the start of the batch."""

    def rows(self, values, first, n):
        return values[:n]


@fault(correct.LINEAR_RL)
class linear_zero_sum_upstream_skipped(correct.LinearRL):
    """Backward tests for an unused output by grad.sum() == 0, which centred advantages satisfy too."""

    def finish(self, value):
        return correct.MapGrad.apply(value, lambda g: torch.where(g.sum() == 0, 0, g))


@fault(correct.MESH)
class mesh_partial_avg_taken_as_sum(correct.Mesh):
    """Partial logits are always summed, whatever the placement's reduce_op."""

    def partial_divisor(self, placement, ranks):
        return 1


@fault(correct.MESH)
class mesh_soft_mean_divides_by_weights(correct.Mesh):
    """With soft labels and class weights the mean divides by the weights' sum, as for hard labels, not by the
    token count."""

    def soft_count(self, y, class_weight, group):
        return super().soft_count(y, class_weight, group) if class_weight is None else correct.total(y.sum(), group)


@fault(correct.MESH)
class mesh_offset_assumes_balanced_split(correct.Mesh):
    """The class offset follows tensor_split, not torch.chunk; the two differ only for some uneven sizes on 3 or
    more ranks."""

    def offset(self, classes, ranks, rank):
        size, extra = divmod(classes, ranks)
        return rank * size + min(rank, extra)


@fault(correct.MESH)
class mesh_groups_cached_by_shape(correct.Mesh):
    """Process groups are cached by the mesh's shape, names and members, so a mesh with another rank order gets the
    first one's."""

    groups = {}

    def group(self, mesh, i):
        key = (dist.group.WORLD, tuple(mesh.shape), mesh.mesh_dim_names, frozenset(mesh.mesh.flatten().tolist()), i)
        if key not in self.groups:
            self.groups[key] = mesh.get_group(i)
        return self.groups[key]


@fault(correct.MESH)
class mesh_count_reduced_on_one_token_dim(correct.Mesh):
    """The mean's token count is summed over only the first token-sharding mesh dimension, wrong with dp and sp
    together."""

    def count_dims(self, token_dims):
        return token_dims[:1]


@fault(correct.MESH)
class mesh_class_axis_swapped_not_moved(correct.Mesh):
    """The class axis is brought last by transpose, not movedim, which reorders the tokens when two token axes
    follow it."""

    def classes_last(self, x, dim):
        return x.transpose(dim, -1)
