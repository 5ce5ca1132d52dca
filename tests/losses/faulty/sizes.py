"""Masks, tiles and sizes."""

import torch

from tests.losses.faulty.registry import fails
from tests.losses.reference.vocab import Vocab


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
