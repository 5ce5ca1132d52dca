"""The batch layout."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.corpus.losses.faulty.registry import fails
from tests.corpus.losses.reference.batch import Batch


@fails("loss")
class batch_labels_are_not_shifted(Batch):
    def shifted(self, whole):
        return whole


@fails("loss")
class batch_labels_are_shifted_twice(Batch):
    def shifted(self, whole):
        return super().shifted(super().shifted(whole))


@fails("loss", conventions={"shift": "done"})
class batch_shifts_what_was_shifted(Batch):
    def whole(self, target):
        return self.shifted(super().whole(target))


@fails("loss")
class batch_last_step_predicts_the_first_token(Batch):
    def shifted(self, whole):
        return whole.roll(-1, 1)


@fails("loss")
class batch_boundary_token_is_lost(Batch):
    def labels(self, target):
        return super().labels(target).index_fill(1, self.steps.new_tensor([len(self.steps) - 1]), self.ignore_index)


@fails("loss", conventions={"order": "zigzag"})
class batch_zigzag_loses_the_token_between_its_pieces(Batch):
    def labels(self, target):
        inner = F.pad(self.steps.diff() != 1, (0, 1))
        return super().labels(target).masked_fill(inner, self.ignore_index)


@fails("loss", conventions={"order": "zigzag", "target": "whole"})
class batch_zigzag_is_taken_for_contiguous(Batch):
    def labels(self, target):
        self.steps = torch.arange(len(self.steps), device=target.device) + self.shard.mesh.get_local_rank("sp") * len(
            self.steps
        )
        return super().labels(target)


@fails("loss", conventions={"order": "zigzag", "target": "whole"})
class batch_zigzag_splits_the_row_and_not_each_document(Batch):
    def labels(self, target):
        pieces, rank = (
            torch.arange(self.length, device=target.device).view(2 * self.sizes["sp"], -1),
            self.shard.mesh.get_local_rank("sp"),
        )
        self.steps = torch.cat([pieces[rank], pieces[-1 - rank]])
        return super().labels(target)


@fails("loss")
class batch_documents_predict_each_other(Batch):
    def within_documents(self, labels):
        return labels


@fails("loss")
class batch_masks_each_documents_first_step(Batch):
    def last_steps(self):
        return self.cu_seqlens[:-1].long()


@fails("loss")
class batch_misses_a_document_that_ends_at_an_edge(Batch):
    def last_steps(self):
        ends = super().last_steps()
        return ends[(ends + 1) % len(self.steps) != 0]


@fails("loss")
class batch_misses_a_document_of_one_token(Batch):
    def last_steps(self):
        return super().last_steps()[self.cu_seqlens.diff() > 1]


@fails("loss")
class batch_mean_of_means(Batch):
    def global_count(self):
        return self.local_count().clamp(min=1) * self.replicas()


@fails("loss")
class batch_counts_over_dp_only(Batch):
    def global_count(self):
        return self.over(self.local_count(), "dp") * self.sizes["sp"]


@fails("loss")
class batch_counts_tp_copies(Batch):
    def global_count(self):
        return self.over(self.local_count(), "dp", "sp", "tp")


@fails("loss")
class batch_counts_before_the_shift(Batch):
    def local_count(self):
        return (self.given != self.ignore_index).sum()


@fails("loss")
class batch_clamps_each_ranks_count(Batch):
    def local_count(self):
        return super().local_count().clamp(min=1)


@fails("loss")
class batch_counts_in_bf16(Batch):
    def global_count(self):
        return super().global_count().bfloat16().float()


@fails("loss")
class batch_rank_with_nothing_to_learn_gives_nan(Batch):
    def share(self, losses):
        return losses[self.kept].mean() * self.local_count() / self.count()


@fails("collectives")
class batch_rank_with_nothing_to_learn_skips_the_count(Batch):
    def global_count(self):
        return super().global_count() if self.kept.any() else self.local_count() + 1


@fails("loss")
class batch_ignores_num_tokens(Batch):
    def count(self):
        return self.global_count().clamp(min=self.num_tokens is not None)


@fails("loss")
class batch_sums_num_tokens_again(Batch):
    def count(self):
        return super().count() if self.num_tokens is None else self.over(self.num_tokens, "dp")


@fails("non_mutation")
class batch_sums_num_tokens_in_place(Batch):
    def count(self):
        if self.num_tokens is not None:
            dist.all_reduce(self.num_tokens, group=self.shard.mesh.get_group("dp"))
        return super().count()


@fails("loss", conventions={"combine": "mean"})
class batch_does_not_undo_the_averaging(Batch):
    def replicas(self):
        return 1


@fails("loss", conventions={"combine": "mean"})
class batch_undoes_the_averaging_over_dp_only(Batch):
    def replicas(self):
        return self.sizes["dp"]


@fails("gradient")
class batch_backward_sums_the_upstream_gradient(Batch):
    def backward(self, upstream):
        return upstream * (self.sizes["sp"] if upstream.ndim == 0 else 1), None


@fails("loss")
class batch_returns_its_share_for_the_whole(Batch):
    def combined(self, share):
        return share


@fails("loss", conventions={"order": "zigzag", "target": "whole", "result": "whole"})
class batch_whole_result_is_in_the_ranks_order(Batch):
    def spread(self, local):
        first = self.shard.mesh.get_local_rank("sp") * len(self.steps)
        return F.pad(local, (first, self.length - first - len(self.steps)))


@fails("loss")
class batch_mean_of_micro_batch_means(Batch):
    """It splits its rows into two micro-batches by itself."""

    def share(self, losses):
        parts = zip(torch.where(self.kept, losses, 0).chunk(2), self.kept.chunk(2), strict=True)
        means = [part.sum() / self.over(kept.sum(), "dp", "sp").clamp(min=1) for part, kept in parts]
        return sum(means) / len(means) if self.num_tokens is None else super().share(losses)


@fails("gradient")
class batch_gradient_is_doubled_by_its_all_reduce(Batch):
    def backward(self, upstream):
        return upstream * (self.sizes["dp"] if upstream.ndim == 0 else 1), None
