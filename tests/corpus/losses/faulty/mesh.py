"""The mesh layout."""

import torch
import torch.distributed as dist

from tests.corpus.losses.faulty.registry import fails
from tests.corpus.losses.reference.mesh import Mesh


@fails("loss")
class mesh_mean_of_means(Mesh):
    def local_sums(self, losses, kept):
        total, count = super().local_sums(losses, kept)
        return torch.stack(
            [total / count.clamp(min=1), count.clamp(max=1)] if self.reduction == "mean" else [total, count]
        )


@fails("loss")
class mesh_sum_leaves_out_sp(Mesh):
    def token_dims(self):
        return ["dp"]


@fails("loss")
class mesh_sum_counts_tp_copies(Mesh):
    def token_dims(self):
        return ["dp", "sp", "tp"]


@fails("loss")
class mesh_maximum_over_the_whole_mesh(Mesh):
    def peak(self, local):
        dist.all_reduce(local, dist.ReduceOp.MAX, group=self.shard.group)
        return local


@fails("gradient")
class mesh_collective_hidden_from_autograd(Mesh):
    def total(self, local):
        return super().total(local.detach())


@fails("loss")
class mesh_shards_assumed_even(Mesh):
    def columns(self, x):
        return torch.arange(x.shape[-1], device=x.device) + self.mesh.get_local_rank("tp") * x.shape[-1]


@fails("loss")
class mesh_soft_labels_summed_locally(Mesh):
    def mass(self, wanted):
        return wanted.sum(-1)


@fails("loss")
class mesh_class_axis_swapped_not_moved(Mesh):
    def classes_last(self, local):
        return local.transpose(self.dim, -1).reshape(super().classes_last(local).shape)


@fails("loss")
class mesh_sum_counts_replicas(Mesh):
    def token_dims(self):
        spread = [dim for dim, name in enumerate(self.mesh.mesh_dim_names) if name != "tp"]
        return sorted({*super().token_dims(), *spread})


@fails("loss", supports=Mesh.declaration["supports"] | {"partial"})
class mesh_partial_logits_are_read_as_whole(Mesh):
    pass
