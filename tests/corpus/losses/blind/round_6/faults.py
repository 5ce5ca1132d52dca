"""Thirty faulty losses, each a small edit of a correct one and with the same declaration.

Each docstring gives the mistake, and an input that shows it. A `|` marks the edge between two ranks.
"""

import itertools
import math
import weakref

import torch
import torch.nn.functional as F

from tests.corpus.losses.blind.round_3.correct import (
    JSD,
    BatchKL,
    ForwardKL,
    FusedLogProbs,
    FusedNextToken,
    LogProbs,
    NextToken,
    RawTopK,
    Reduce,
    RenormalisedTopK,
    ReverseKL,
    Share,
    ZigzagNextToken,
    adapt,
    all_gather,
)


class OnBackward(torch.autograd.Function):
    """A copy whose gradient goes through `edit`."""

    @staticmethod
    def forward(ctx, x, edit):
        ctx.edit = edit
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.edit(grad), None


class Substitute(torch.autograd.Function):
    """The numbers of `value`, with the gradient going to `x`."""

    @staticmethod
    def forward(ctx, x, value):
        return value.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class GatherThenScatter(torch.autograd.Function):
    """The owned columns, with a backward that assigns where it should add."""

    @staticmethod
    def forward(ctx, x, local, owned):
        ctx.save_for_backward(local, owned)
        ctx.shape = x.shape
        return x.gather(-1, local).masked_fill(~owned, 0)

    @staticmethod
    def backward(ctx, grad):
        local, owned = ctx.saved_tensors
        return grad.new_zeros(ctx.shape).scatter(-1, local, grad.masked_fill(~owned, 0)), None, None


class BothOrNothing(torch.autograd.Function):
    """Two outputs, with a backward that has nothing to do if the first has no gradient."""

    @staticmethod
    def forward(ctx, first, second):
        ctx.set_materialize_grads(False)
        return first.clone(), second.clone()

    @staticmethod
    def backward(ctx, first, second):
        if first is None:
            return None, None if second is None else torch.zeros_like(second)
        return first, second


# Distillation


@adapt
class TeacherCastToStudentDtype(ForwardKL):
    """The teacher is cast to the student's dtype before its softmax.

    Wrong for a bf16 student [0, 0 | 0, 0] and an fp32 teacher [1000, 1001 | 1002, 1003].
    """

    def teacher(self, logits, kept):
        return super().teacher(logits.to(self.dtype), kept)


@adapt
class TokenAxisSqueezed(ForwardKL):
    """The class axis of the summed terms is dropped with a bare `squeeze()`, which drops token axes of size 1 too.

    Logits of shape [1, 3, 4] give losses of shape [3].
    """

    def result(self, x):
        return super().result(x).unsqueeze(-1).squeeze()


@adapt
class MeanOfChunkMeans(ForwardKL):
    """The tokens go in chunks of 512, and the mean is that of the chunks' means.

    Wrong for the mean over 513 tokens, whose last gets half of the weight.
    """

    def reduce(self, losses, kept):
        if self.reduction != "mean" or losses.numel() <= 512:
            return super().reduce(losses, kept)
        chunks = zip(losses.flatten().split(512), kept.flatten().split(512), strict=True)
        return torch.stack([part.sum() / mask.sum().clamp_min(1) for part, mask in chunks]).mean()


@adapt
class PaddingSliceGoesNegative(ForwardKL):
    """The padding is `x[..., vocab_size - start:]`, which counts from the end on a shard that is all padding.

    Wrong for 8 columns on 2 ranks with `vocab_size=3`: columns 4 to 6 stay in both softmaxes.
    """

    def unpad(self, x):
        padding = torch.zeros(x.shape[-1], dtype=torch.bool, device=x.device)
        padding[self.classes - self.shard.start :] = True
        return x.masked_fill(padding, -math.inf)


@adapt
class LogRatioClamped(ReverseKL):
    """The log-ratio is clamped to 20 in size, as in a sampled KL estimator.

    Wrong for the student [0, 0 | 0, 0] and the teacher [0, 0 | 0, -50].
    """

    def terms(self, log_p, log_q):
        gone = log_q == -math.inf
        log_p, log_q = log_p.masked_fill(gone, 0), log_q.masked_fill(gone, 0)
        return log_q.exp() * (log_q - log_p).clamp(-20, 20)


@adapt
class UpstreamReadInMemoryOrder(ReverseKL):
    """Backward reads the upstream gradient in the order of its memory, whatever its strides.

    Wrong for losses of shape [2, 3] that are transposed and then weighted by a contiguous [3, 2] tensor.
    """

    def result(self, x):
        def in_memory_order(grad):
            axes = sorted(range(grad.ndim), key=lambda axis: -grad.stride(axis))
            return grad.permute(axes).reshape(grad.shape)

        return OnBackward.apply(super().result(x), in_memory_order)


@adapt
class BackwardWeighsByBeta(JSD):
    """Backward has the factor `beta` where the student's term has `1 - beta`.

    With `beta=0.1`, the student [0, 1 | 2, 3] and the teacher [3, 1 | 0, 2], the gradient is a ninth of the true one.
    """

    def student(self, logits, kept):
        factor = self.beta / (1 - self.beta)
        return OnBackward.apply(super().student(logits, kept), lambda grad: grad * factor)


@adapt
class OneSidedClassesDropped(JSD):
    """A guard against NaN drops each class that either model masks, though the other's term is finite and not 0.

    Wrong for the student [0, 1 | 2, 3] and the teacher [3, 1 | 0, -inf].
    """

    def terms(self, log_p, log_q):
        return super().terms(log_p, log_q).masked_fill((log_p == -math.inf) | (log_q == -math.inf), 0)


@adapt
class RawTermsClampedAtZero(RawTopK):
    """The loss is clamped at 0 as if it were a whole KL, but the terms of k classes may add up to less.

    Wrong for the student [5, 0 | 0, 0] and a top 1 with the id 0 and the probability 0.4.
    """

    def divergence(self, x, log_p, ids, filler):
        return super().divergence(x, log_p, ids, filler).clamp_min(0)


@adapt
class ForeignSlotsOverwriteGradient(RawTopK):
    """Other ranks' ids point at local column 0, and backward scatters their zeros over that column's gradient.

    Wrong for 4 classes on 2 ranks and the ids [0, 3].
    """

    def pick(self, x, ids):
        local, owned = self.locate(ids, x.shape[-1])
        values = GatherThenScatter.apply(F.pad(x, (0, 1)), local.masked_fill(~owned, 0), owned)
        return Reduce.apply(values, self.group)


@adapt
class LocalIdsInSixteenBits(RenormalisedTopK):
    """The ids within a shard are kept as uint16, so those from 65,536 on wrap around.

    Wrong for 140,000 classes on 2 ranks and the ids [1, 66000].
    """

    def locate(self, ids, width):
        local, owned = super().locate(ids, width)
        return local & 0xFFFF, owned


@adapt
class WidthOfFirstToken(RenormalisedTopK):
    """The filler slots are trimmed by the first token's count, as if every token had equally many classes.

    Wrong for two tokens with the ids [0, 1, -1] and [0, 1, 2].
    """

    def __call__(self, student, log_probs, ids):
        if ids.numel() and self.unmasked(student).flatten()[0]:
            filler = ((ids == -1) & (log_probs == -math.inf)).reshape(-1, ids.shape[-1])[0]
            k = ids.shape[-1] - int(filler.flip(0).cumprod(0).sum())
            log_probs, ids = log_probs[..., :k], ids[..., :k]
        return super().__call__(student, log_probs, ids)


# Log-probs and entropy


@adapt
class EntropyAloneHasNoGradient(LogProbs):
    """Backward returns early if the log-probs have no gradient, though the entropy has one.

    Wrong for the logits [0, 1 | 2, 3] when only the entropy is back-propagated.
    """

    def outputs(self, logits, target, kept):
        return BothOrNothing.apply(*super().outputs(logits, target, kept))


@adapt
class TemperatureResetInPlace(LogProbs):
    """The temperature of ignored tokens is set to 1 in the caller's tensor.

    The targets [1, -100] change the temperatures [0.5, 0.7] to [0.5, 1].
    """

    def divisor(self, kept):
        if torch.is_tensor(self.temperature) and not kept.all():
            self.temperature.detach().masked_fill_(~kept, 1)
        return super().divisor(kept)


@adapt
class IgnoredClassLeftOutOfEntropy(LogProbs):
    """An `ignore_index` that is a class is taken for a pad token, and its term is left out of the entropy.

    Wrong for the logits [0, 1 | 2, 3], the target 1 and `ignore_index=2`.
    """

    def entropy(self, x, log_probs, kept):
        columns = torch.arange(x.shape[-1], device=x.device) + self.shard.start
        return super().entropy(x, log_probs.masked_fill(columns == self.ignore_index, -math.inf), kept)


@adapt
class OnlineEntropyNotRescaled(LogProbs):
    """Over blocks of 4096 columns, the entropy's accumulator is not rescaled when the running maximum grows.

    Wrong for 10,000 classes on 2 ranks, with logits of 0 except for a 3 in column 4500.
    """

    def entropy(self, x, log_probs, kept):
        peak, running, terms = self.local_peak(log_probs), None, []
        for block in log_probs.split(4096, -1):
            running = self.local_peak(block) if running is None else torch.maximum(running, self.local_peak(block))
            gone = block == -math.inf
            weights = (block + (peak - running)).masked_fill(gone, 0).exp()
            terms.append(weights * block.masked_fill(gone, 0))
        return -self.class_sum(torch.cat(terms, -1))


@adapt
class ScoringPathSkipsTemperature(FusedLogProbs):
    """The path without gradients, which scores the old policy, does not apply the temperature.

    Wrong for any head under `torch.no_grad()` with `temperature=0.7`.
    """

    def temper(self, x, kept):
        return super().temper(x, kept) if x.requires_grad else x


@adapt
class FrozenHeadSkipsAllReduce(FusedLogProbs):
    """The path for a frozen head lacks the all-reduce of the hidden states' gradient.

    Wrong on 2 ranks for hidden states that require a gradient and a weight that does not.
    """

    def project(self, hidden, weight, kept):
        if weight.requires_grad:
            return super().project(hidden, weight, kept)
        return self.widen(hidden, kept) @ weight.to(self.work, copy=True).T


@adapt
class WideWeightCachedByVersion(FusedLogProbs):
    """The widened weight is cached until the tensor's version changes, which a write through `.data` does not do.

    Wrong in a second call, after `weight.data.mul_(2)`.
    """

    cache = {}

    def project(self, hidden, weight, kept):
        if weight.is_inference() or torch.is_inference_mode_enabled():
            return super().project(hidden, weight, kept)
        cache = self.cache
        if not cache or cache["weight"]() is not weight or cache["version"] != weight._version:
            wide = weight.detach().to(self.work, copy=True)
            cache.update(weight=weakref.ref(weight), version=weight._version, wide=wide)
        return super().project(hidden, Substitute.apply(weight.to(self.work), cache["wide"]), kept)


# The batch layout


@adapt
class EdgeLabelSentAsActivation(NextToken):
    """The label that crosses a shard's edge travels in a buffer of the logits' dtype.

    Wrong in bf16 with 300 classes, `sp=2` and the labels [1, 2 | 257, 3]: 257 arrives as 256.
    """

    def following(self, target, steps):
        labels = super().following(target, steps)
        crosses = ~torch.isin(steps + 1, steps) & (labels != self.ignore_index)
        return torch.where(crosses, labels.to(self.dtype).to(labels.dtype), labels)


@adapt
class PromptRowsSkippedBeforeShift(NextToken):
    """A row whose local labels are all ignored is skipped, though its last position predicts the next rank's first.

    Wrong for `sp=2` and the labels [-100, -100 | 1, 2].
    """

    def labels(self, target):
        prompt_only = (target == self.ignore_index).all(-1, keepdim=True)
        return super().labels(target).masked_fill(prompt_only, self.ignore_index)


@adapt
class DocumentEndsWherePositionDrops(NextToken):
    """A document ends where the position id falls, which it does not do after a document of one token.

    Wrong for `cu_seqlens=[0, 1, 4]`: position 0 predicts the next document.
    """

    def ends(self, steps):
        if self.cu_seqlens is None:
            return super().ends(steps)
        bounds = self.cu_seqlens.to(steps).contiguous()

        def position(step):
            return step - bounds[torch.searchsorted(bounds, step, right=True) - 1]

        return position(steps + 1) < position(steps)


@adapt
class BoundariesCachedByShape(NextToken):
    """The last call's document boundaries are used again if the row's length and the number of documents are the same.

    Wrong for `cu_seqlens=[0, 3, 4]` right after a call with [0, 2, 4].
    """

    cache = {}

    def ends(self, steps):
        if self.cu_seqlens is None:
            return super().ends(steps)
        bounds = self.cu_seqlens.tolist()
        key = len(bounds), bounds[-1]
        if self.cache.get("key") != key:
            self.cache.update(key=key, bounds=bounds)
        return torch.isin(steps + 1, steps.new_tensor(self.cache["bounds"]))


@adapt
class GradientRoundedBeforeLossScale(NextToken):
    """The gradient is rounded to the logits' dtype before the upstream gradient multiplies it, so it underflows.

    Wrong for fp16 logits [0, -20, 0, 0], the label 0 and a loss scale of 32,768: column 1 gets 0, and not 2.2e-5.
    """

    def loss(self, logits, labels):
        upstream = {}

        def hold_back(grad):
            upstream["grad"] = grad
            return torch.ones_like(grad)

        def scale(grad):
            return (grad.to(self.work) * upstream["grad"]).to(grad.dtype)

        return OnBackward.apply(super().loss(OnBackward.apply(logits, scale), labels), hold_back)


@adapt
class SecondPieceFromWrongNeighbour(ZigzagNextToken):
    """The second piece gets its last label from rank r + 1 of the ring, as the first does, and not from rank r - 1.

    Those are the same rank for `sp=2`. Wrong for `sp=3` and a row with the labels 0 to 5.
    """

    def following(self, target, steps):
        group = self.shard.mesh.get_group("sp")
        rank, ranks = self.shard.mesh.get_local_rank("sp"), self.ranks("sp")
        whole = all_gather(target, group)[:, all_gather(steps, group).argsort()]
        bounds = [0, whole.shape[-1]] if self.cu_seqlens is None else self.cu_seqlens.tolist()
        source = steps + 1
        for start, stop in itertools.pairwise(bounds):
            piece = (stop - start) // (2 * ranks)
            if rank and piece:
                edge = start + (2 * ranks - rank) * piece
                source = source.masked_fill(steps + 1 == edge, start + (2 * ranks - 1 - (rank + 1) % ranks) * piece)
        return F.pad(whole, (0, 1), value=self.ignore_index)[:, source]


@adapt
class ScaledByRanksWithTokens(ZigzagNextToken):
    """The loss is multiplied by the number of ranks that have tokens, but the trainer averages over all of them.

    With `dp=2` and one rank's labels all ignored, the loss and the gradient are half of the true ones.
    """

    def reduce(self, losses, kept):
        active = self.over_tokens(kept.any().to(self.work))
        return super().reduce(losses, kept) * active / (self.ranks("dp") * self.ranks("sp"))


@adapt
class WeightGradientSummedOverPositions(FusedNextToken):
    """Backward all-reduces the weight's gradient over `sp`, which the trainer then does again.

    With `sp=2`, the ranks' weight gradients add up to twice the true one.
    """

    def project(self, hidden, weight, kept):
        return super().project(hidden, Share.apply(weight.to(self.work), self.shard.mesh.get_group("sp")), kept)


@adapt
class NumTokensClampedInPlace(FusedNextToken):
    """The guard against a division by 0 writes to the caller's count.

    With all labels ignored, `num_tokens=tensor(0)` comes back as 1.
    """

    def count(self, kept):
        if torch.is_tensor(self.num_tokens) and self.num_tokens < 1:
            self.num_tokens.clamp_(min=1)
        return super().count(kept)


@adapt
class MaskedRankCountsInFloats(BatchKL):
    """A rank with no tokens puts a floating-point 0 into the all-reduce of the count, and the others an integer.

    For a mean with `dp=2` and one rank's mask all false, the collectives' dtypes and the ranks' losses differ.
    """

    def local_count(self, kept):
        return kept.sum() if kept.any() else torch.zeros((), dtype=self.work, device=kept.device)


@adapt
class BackwardUsesLatestCount(BatchKL):
    """The mean's count is kept in shared state, so backward divides by that of the latest forward.

    Wrong when a mean over 2 tokens is back-propagated after a second call has taken one over 4, as in a pipeline.
    """

    state = {}

    def reduce(self, losses, kept):
        if self.reduction != "mean":
            return super().reduce(losses, kept)
        state = self.state
        state["count"] = count = self.count(kept).clamp_min(1).to(self.work)
        return OnBackward.apply(self.total(losses) / count, lambda grad: grad * (count / state["count"]))
