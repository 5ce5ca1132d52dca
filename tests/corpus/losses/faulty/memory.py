"""Inputs that are overwritten, and buffers that are shared between calls."""

from tests.corpus.losses.faulty.registry import fails
from tests.corpus.losses.reference.vocab import Vocab

STATE = {}


@fails("non_mutation")
class fp32_logits_overwritten(Vocab):
    def forward(self, logits):
        result = super().forward(logits)
        logits.data.float().neg_()
        return result


@fails("non_mutation")
class gradient_written_over_the_logits(Vocab):
    def forward(self, logits):
        self.logits = logits.data
        return super().forward(logits)

    def backward(self, *given):
        gradient = super().backward(*given)
        self.logits.copy_(gradient)
        return gradient


@fails("non_mutation")
class ignored_targets_overwritten(Vocab):
    def reduce(self, losses):
        self.target.data[~self.kept] = 0
        return super().reduce(losses)


@fails("non_mutation")
class upstream_overwritten(Vocab):
    def backward(self, upstream, *saved):
        gradient = super().backward(upstream, *saved)
        if upstream.is_contiguous():
            upstream.data.zero_()
        return gradient


@fails("non_mutation")
class class_weights_normalised_in_place(Vocab):
    def reduce(self, losses):
        if self.class_weight is not None:
            self.class_weight /= 2
        return super().reduce(losses)


@fails("non_mutation")
class writes_before_a_view(Vocab):
    def forward(self, logits):
        if logits.storage_offset():
            logits.data.as_strided((1,), (1,), 0).zero_()
        return super().forward(logits)


@fails("non_mutation")
class logits_restored_in_backward(Vocab):
    def forward(self, logits):
        result = super().forward(logits)
        self.logits = logits.data.neg_()
        return result

    def backward(self, *given):
        self.logits.neg_()
        return super().backward(*given)


@fails("reuse")
class saved_in_a_global(Vocab):
    def save(self, ctx, tensors):
        STATE["saved"] = tensors

    def saved(self, ctx):
        return STATE["saved"]


@fails("reuse")
class saved_on_a_stack(Vocab):
    def save(self, ctx, tensors):
        STATE.setdefault("stack", []).append(tensors)

    def saved(self, ctx):
        return STATE["stack"].pop()


@fails("reuse")
class result_buffer_reused(Vocab):
    def forward(self, logits):
        loss, saved = super().forward(logits)
        return STATE.setdefault((loss.shape, loss.dtype), loss).data.copy_(loss), saved


@fails("reuse")
class gradient_buffer_reused(Vocab):
    def backward(self, *given):
        gradient = super().backward(*given)
        return STATE.setdefault((gradient.shape, gradient.dtype), gradient).copy_(gradient)


@fails("reuse")
class second_backward_differs(Vocab):
    def backward(self, upstream, softmax, *rest):
        gradient = super().backward(upstream, softmax, *rest)
        softmax.data.copy_(gradient)
        return gradient
