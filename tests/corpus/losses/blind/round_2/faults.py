"""Thirty faulty losses. Each overrides one step of a correct one."""

import math
import weakref

import torch
import torch.distributed as dist

from . import correct
from .correct import fault


@fault()
class vocab_empty_shard_max_is_zero(correct.Vocab):
    """A rank with no real column offers 0 as its maximum, so very negative rows underflow."""

    def local_max(self, x):
        return x.amax(-1) if x.shape[-1] else x.new_zeros(x.shape[:-1])


@fault()
class vocab_padding_only_on_last_rank(correct.Vocab):
    """Only the last rank drops padding, though it can span several shards."""

    def real_width(self, width):
        return super().real_width(width) if self.shard.rank == self.shard.world_size - 1 else width


@fault()
class vocab_gradient_rounded_before_loss_scale(correct.Vocab):
    """Softmax minus target is stored in the input's dtype, so fp16 underflows before the loss scale lifts it."""

    def unit_gradient(self, p, hot):
        return super().unit_gradient(p, hot).to(self.input_dtype).to(p.dtype)


@fault()
class vocab_softcap_backward_caps_twice(correct.Vocab):
    """The cap saves its output, which backward takes for its input."""

    def cap_forward(self, x):
        capped, _ = super().cap_forward(x)
        return capped, (capped,)


@fault()
class vocab_z_loss_gradient_at_ignored(correct.Vocab):
    """The z-loss gradient is added after ignored tokens were masked."""

    def z_gradient(self, p, lse, upstream):
        return (upstream * 2 * self.z_loss * lse).unsqueeze(-1) * p


@fault()
class vocab_column_ids_cached_by_width(correct.Vocab):
    """The cache of class ids is keyed by the shard's width and rank, not by where it starts."""

    cache = {}

    def columns(self, x):
        key = (x.shape[-1], self.shard.rank, self.shard.world_size, x.device)
        if key not in self.cache:
            self.cache[key] = super().columns(x)
        return self.cache[key]


@fault()
class vocab_upstream_strides_ignored(correct.Vocab):
    """Backward copies a broadcast upstream gradient, but reads any other as if it were row-major."""

    def read_upstream(self, upstream):
        if 0 in upstream.stride():
            upstream = upstream.contiguous()
        return super().read_upstream(upstream.as_strided((upstream.numel(),), (1,)).view(upstream.shape))


@fault()
class vocab_range_check_dropped_when_compiled(correct.Vocab):
    """The check of class ids needs a host sync, so it is left out while compiling."""

    def is_bad(self, target):
        if not torch.compiler.is_compiling() and super().is_bad(target).any():
            raise IndexError("a class id is out of range")
        return torch.zeros_like(self.kept)


@fault()
class vocab_evaluation_scales_in_place(correct.Vocab):
    """With no gradient to track, the temperature divides in place, and the upcast of fp32 logits is no copy."""

    def scale(self, x):
        if self.temperature is None or (torch.is_grad_enabled() and x.requires_grad):
            return super().scale(x)
        return x.div_(self.divisor(x))


@fault()
class vocab_ignore_index_zero_is_unset(correct.Vocab):
    """An ignore_index of 0 is falsy, and falls back to the default."""

    def is_kept(self, target):
        return target != (self.ignore_index or -100)


@fault()
class sequence_backward_offset_assumes_chunks(correct.Sequence):
    """Backward finds its steps as torch.chunk would, whatever the real split is."""

    def gather_backward(self, upstream):
        length = self.shard.stop - self.shard.start
        start = self.shard.rank * math.ceil(self.shard.total / self.shard.world_size)
        return (upstream.narrow(0, min(start, self.shard.total - length), length),)


@fault()
class sequence_weight_sum_clamped_to_one(correct.Sequence):
    """The guard against dividing by no tokens also lifts a sum of class weights that is below 1."""

    def denominator(self):
        return correct.all_reduce(self.token_weight.sum(), [self.shard.group]).clamp(min=1)


@fault()
class sequence_smoothing_mass_is_target_weight(correct.Sequence):
    """Backward scales the softmax by the target's class weight alone, also under label smoothing."""

    def target_mass(self):
        return self.token_weight


@fault()
class sequence_result_aliases_gather_buffer(correct.Sequence):
    """The result is a persistent communication buffer, which the next call of that shape overwrites."""

    buffers = {}

    def gather(self, local):
        gathered = super().gather(local)
        key = (gathered.shape, gathered.dtype, gathered.device, torch.is_inference_mode_enabled())
        return self.buffers.setdefault(key, gathered).copy_(gathered).data


@fault()
class sequence_gather_buffer_has_default_dtype(correct.Sequence):
    """The gather buffer is made with no dtype, so fp64 losses pass through fp32."""

    def gather(self, local):
        whole = torch.zeros(self.shard.total, *local.shape[1:], device=local.device)
        whole[self.shard.start : self.shard.stop] = local
        return correct.all_reduce(whole, [self.shard.group]).to(local.dtype)


@fault()
class sequence_infinite_loss_saturates(correct.Sequence):
    """A guard for the collective turns an infinite loss into the largest finite number."""

    def gather(self, local):
        return super().gather(local.nan_to_num(nan=math.nan))


@fault()
class linear_weight_gradient_accumulates_in_16_bits(correct.Linear):
    """The weight gradient is accumulated over chunks of tokens in the weight's own dtype."""

    def weight_gradient(self, upstream, rows):
        total = rows.new_zeros(self.width, rows.shape[1], dtype=self.weight_dtype)
        for part, inputs in zip(upstream.split(64), rows.split(64)):
            total += self.matmul(part.T, inputs)
        return total


@fault()
class linear_weight_gradient_drops_remainder(correct.Linear):
    """Long batches are cut into equal chunks, and the tokens left over add nothing to the weight gradient."""

    def weight_gradient(self, upstream, rows):
        chunks = max(1, math.ceil(len(rows) / 1024))
        size = len(rows) // chunks
        parts = [slice(i * size, (i + 1) * size) for i in range(chunks)]
        return sum(self.matmul(upstream[part].T, rows[part]) for part in parts)


@fault()
class linear_frozen_weight_skips_all_reduce(correct.Linear):
    """The hidden gradient is summed alongside the weight gradient, so not at all under a frozen head."""

    def sum_hidden_gradient(self, gradient):
        return super().sum_hidden_gradient(gradient) if self.trains_weight else gradient


@fault()
class linear_upcast_weight_goes_stale(correct.Linear):
    """The fp32 copy of a 16-bit weight is kept until its version changes, which an update through .data never does."""

    last = {}

    def upcast_weight(self, weight):
        if weight.dtype == self.dtype or weight.is_inference():
            return super().upcast_weight(weight)
        key = (weight._version, self.dtype)
        if self.last.get("key") != key or self.last["source"]() is not weight:
            self.last.update(key=key, source=weakref.ref(weight), copy=weight.detach().to(self.dtype))
        return self.last["copy"]


@fault()
class linear_entropy_backward_nan_at_masked_class(correct.Linear):
    """Only the forward of the entropy guards 0 * -inf, so a class banned by its bias poisons the gradients."""

    def entropy_gradient(self, log_p, entropy):
        return -log_p.exp() * (log_p + entropy.unsqueeze(-1))


@fault()
class linear_bias_escapes_temperature(correct.Linear):
    """The temperature is folded into the product, and the bias is added afterwards."""

    def transform(self, x):
        return self.cap(self.add_bias(self.scale(x)))


@fault()
class linear_padding_rows_enter_hidden_gradient(correct.Linear):
    """Backward multiplies the padding rows of the weight by zero, so a NaN there reaches the hidden gradient."""

    def hidden_gradient(self, upstream, weight):
        padded = torch.nn.functional.pad(upstream, (0, len(weight) - self.width))
        return self.matmul(padded, self.upcast_weight(weight))


@fault()
class linear_matmul_precision_restored_lossily(correct.Linear):
    """TF32 is switched off and restored as a boolean, which turns a matmul precision of "medium" into "high"."""

    def matmul(self, a, b):
        allowed = torch.get_float32_matmul_precision() != "highest"
        if not allowed:
            return super().matmul(a, b)
        torch.set_float32_matmul_precision("highest")
        try:
            return super().matmul(a, b)
        finally:
            torch.set_float32_matmul_precision("high")


@fault()
class mesh_class_offset_assumes_balanced_split(correct.Mesh):
    """The first class of a shard is found as tensor_split would, not as torch.chunk does."""

    def class_start(self, logits):
        def balanced(size, parts, index):
            base, extra = divmod(size, parts)
            return index * base + min(index, extra), base + (index < extra)

        return correct.local_ranges(logits.shape, self.mesh, logits.placements, balanced)[self.axis][0]


@fault()
class mesh_count_includes_replicas(correct.Mesh):
    """Tokens are counted over every dimension but tp, even one on which they are replicated."""

    def denominator(self):
        groups = [self.group(i) for i, name in enumerate(self.mesh.mesh_dim_names) if name != "tp"]
        return correct.all_reduce(self.token_weight.sum(), groups)


@fault()
class mesh_tp_index_from_global_rank(correct.Mesh):
    """The place along tp is the global rank modulo its size, which holds only for the usual order of ranks."""

    def class_start(self, logits):
        tp = self.mesh.mesh_dim_names.index("tp")
        if not logits.placements[tp].is_shard():
            return 0
        return correct.chunk(self.classes, self.mesh.size(tp), dist.get_rank() % self.mesh.size(tp))[0]


@fault()
class mesh_class_axis_swapped_not_moved(correct.Mesh):
    """The class axis is swapped with the last one, which reorders the token axes if two of them follow it."""

    def classes_last(self, local):
        tokens = [size for axis, size in enumerate(local.shape) if axis != self.axis]
        return local.transpose(self.axis, -1).reshape(*tokens, local.shape[self.axis])


@fault()
class mesh_groups_cached_by_name_and_size(correct.Mesh):
    """Groups are cached by a dimension's name and size, so a second mesh may get those of the first."""

    cache = {}

    def group(self, i):
        key = (self.mesh.mesh_dim_names[i], self.mesh.size(i), self.mesh.size())
        return self.cache.setdefault(key, self.mesh.get_group(i))


@fault()
class mesh_count_in_logits_dtype(correct.Mesh):
    """The mean's denominator takes the dtype of the logits, so it is rounded in bf16 and overflows in fp16."""

    def denominator(self):
        return super().denominator().to(self.input_dtype)
