"""Range and precision."""

import torch
import torch.distributed as dist

from tests.corpus.losses.faulty.registry import fails
from tests.corpus.losses.reference.vocab import Vocab


@fails("loss")
class no_maximum(Vocab):
    def peak(self, x):
        return super().peak(x) * 0


@fails("loss")
class local_maximum(Vocab):
    def peak(self, x):
        return self.local_peak(x)


@fails("loss")
class maximum_starts_at_zero(Vocab):
    def local_peak(self, x):
        return super().local_peak(x).clamp(min=0)


@fails("loss")
class maximum_starts_at_minus_1e9(Vocab):
    def local_peak(self, x):
        return super().local_peak(x).clamp(min=-1e9)


@fails("loss")
class maximum_exchanged_in_fp16(Vocab):
    def peak(self, x):
        return self.combine(self.local_peak(x).half(), dist.ReduceOp.MAX).to(x.dtype)


@fails("loss")
class log_of_softmax(Vocab):
    def log_p(self, shifted, total):
        return (shifted.exp() / total).log()


@fails("loss")
class log_of_clamped_softmax(Vocab):
    def log_p(self, shifted, total):
        return (shifted.exp() / total).clamp(min=1e-30).log()


@fails("loss", dtypes={"fp32"})
class epsilon_in_the_log(Vocab):
    def log_p(self, shifted, total):
        return shifted - (total + 1e-6).log()


@fails("loss")
class no_log_sum(Vocab):
    def log_p(self, shifted, total):
        self.shifted = shifted
        return super().log_p(shifted, total)

    def terms(self, wanted, log_p):
        return super().terms(wanted, self.shifted)


@fails("loss")
class sum_in_the_input_dtype(Vocab):
    def total(self, shifted):
        return self.combine(self.local_total(shifted).to(self.dtype)).to(shifted.dtype)


@fails("loss")
class fp64_computed_in_fp32(Vocab):
    def work(self, logits):
        return torch.float32


@fails("loss", dtypes={"fp32"})
class fp32_result_in_bf16(Vocab):
    def reduce(self, losses):
        return super().reduce(losses.bfloat16())


@fails("loss")
class logits_clamped(Vocab):
    def scores(self, logits):
        return super().scores(logits.to(self.weight.dtype).clamp(-1e4, 1e4))


@fails("gradient")
class small_gradients_dropped(Vocab):
    def backward(self, *given):
        gradient = super().backward(*given)
        return gradient * (gradient.abs() > 2**-12)


@fails("gradient")
class softmax_saved_in_fp16(Vocab):
    def backward(self, upstream, softmax, *rest):
        return super().backward(upstream, softmax.half(), *rest)


@fails("gradient")
class bf16_gradient_has_no_softmax(Vocab):
    def backward(self, upstream, softmax, *rest):
        return super().backward(upstream, softmax * (self.dtype != torch.bfloat16), *rest)
