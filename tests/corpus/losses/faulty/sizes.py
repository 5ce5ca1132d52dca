"""Masks, tiles and sizes."""

import math

import torch
import torch.distributed as dist

from tests.corpus.losses.faulty.registry import fails
from tests.corpus.losses.reference.linear import Linear
from tests.corpus.losses.reference.sequence import Sequence
from tests.corpus.losses.reference.vocab import Vocab


@fails("loss")
class masked_columns_times_zero(Vocab):
    def terms(self, wanted, log_p):
        return -wanted * log_p.masked_fill(self.columns >= self.classes, 0)


@fails("loss")
class masked_shard_gives_nan(Vocab):
    def local_total(self, shifted):
        if not shifted.shape[-1] or self.shard.start >= self.classes:
            return super().local_total(shifted)
        own = self.local_peak(shifted)
        return super().local_total(shifted - own) * own.exp()


@fails("loss")
class masked_block_gives_nan(Vocab):
    def local_total(self, shifted):
        first_block = shifted[..., :4096].amax(-1, keepdim=True) if shifted.shape[-1] > 4096 else 0
        return super().local_total(shifted) + 0 * first_block


@fails("loss")
class tile_padding_joins_the_sum(Vocab):
    def peak(self, x):
        self.top = super().peak(x)
        return self.top

    def local_total(self, shifted):
        zeros = -shifted.shape[-1] % 128 if shifted.shape[-1] > 128 else 0
        return super().local_total(shifted) + (zeros * (-self.top).exp() if zeros else 0)


@fails("loss")
class last_partial_block_dropped(Vocab):
    def local_total(self, shifted):
        return super().local_total(shifted[..., : shifted.shape[-1] // 4096 * 4096 or None])


@fails("loss")
class only_32768_columns_summed(Vocab):
    def local_total(self, shifted):
        return super().local_total(shifted[..., :32768])


@fails("gradient")
class only_2048_tokens_get_a_gradient(Vocab):
    def backward(self, upstream, *saved):
        token = torch.arange(upstream.numel(), device=upstream.device).view(upstream.shape)
        return super().backward(upstream * (token < 2048), *saved)


@fails("gradient")
class only_65535_tokens_get_a_gradient(Vocab):
    def backward(self, upstream, *saved):
        token = torch.arange(upstream.numel(), device=upstream.device).view(upstream.shape)
        return super().backward(upstream * (token < 65535), *saved)


@fails("loss")
class squeezes_a_single_token(Vocab):
    def reduce(self, losses):
        return super().reduce(losses).squeeze()


@fails("loss", only_with={"level": "full"})
class token_losses_are_summed_one_by_one(Vocab):
    def reduce(self, losses):
        if self.reduction == "none" or losses.numel() < 2 or losses.dtype != torch.float32:
            return super().reduce(losses)
        each = torch.where(self.kept, losses, 0).flatten()
        total = each.new_zeros(1).index_add(0, torch.zeros_like(each, dtype=torch.long), each)[0]
        return total if self.reduction == "sum" else total / self.count()


@fails("loss", only_with={"strict": True})  # PyTorch's own mean overflows too
class sum_is_cast_before_the_division(Vocab):
    def reduce(self, losses):
        if self.reduction != "mean":
            return super().reduce(losses)
        return losses[self.kept].sum().to(self.dtype) / self.count()


@fails("collectives")
class sequence_chunks_only_the_kept_tokens(Sequence):
    def local_losses(self, logits, target, kept):
        for _ in range(math.ceil(int(kept.sum()) / 256) - 1):
            dist.all_reduce(logits.new_zeros(1), group=self.shard.group)
        return super().local_losses(logits, target, kept)


@fails("loss")
class linear_reads_4096_features(Linear):
    def scores(self, hidden, weight, bias, temperature):
        return super().scores(hidden[:, :4096], weight[:, :4096], bias, temperature)


@fails("loss")
class each_chunk_reads_the_first_chunks_temperatures(Vocab):
    def scores(self, logits):
        if torch.is_tensor(self.temperature):
            flat = self.temperature.reshape(-1)
            self.temperature = flat[torch.arange(len(flat), device=flat.device) % 512].view(self.temperature.shape)
        return super().scores(logits)
