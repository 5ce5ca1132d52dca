"""Steps whose fault is not in the first gradient, each beside a correct twin."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from conformance.training.declared.batches import answers
from tests.corpus.steps.correct import Step, declared, shifted
from tests.corpus.steps.faulty import faulty
from tests.corpus.steps.layered import Layered, WithABuffer


class ByHand(Step):
    """No wrapper syncs its gradients."""

    def wrap(self):
        return self.model

    def syncing(self, wrapped, is_last):
        return torch.enable_grad()

    def sync(self, *unused):
        for each in (each for each in self.model.parameters() if each.grad is not None):
            dist.all_reduce(each.grad.div_(self.ranks))


class Sharded(ByHand):
    def wrap(self):
        return fully_shard(self.model, mesh=self.dp)


# Clipping


class Clips(Step):
    def update(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        super().update()


class TensorParallel(ByHand):
    replicas_counted = False

    def wrap(self):
        return parallelize_module(
            self.model, self.shard.mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()}
        )

    def scaled(self, loss):
        return loss

    def update(self):
        gradients = [each.grad for each in self.model.parameters() if each.grad is not None]
        own = [each.to_local() if isinstance(each, DTensor) else each for each in gradients]
        shares = [1 if isinstance(each, DTensor) or self.replicas_counted else 1 / self.ranks for each in gradients]
        square = sum(share * each.square().sum() for share, each in zip(shares, own, strict=True))
        dist.all_reduce(square)
        torch._foreach_mul_(own, (0.1 / square.sqrt()).clamp(max=1))
        super().update()

    def log(self, loss):
        return loss


clips_low = declared(Clips, max_norm=0.1)
clips_over_tensor_ranks = declared(TensorParallel, mesh_dims={"tp"})


@faulty("w2-fp32-tp2_prompts", "the clip's norm or threshold differs", mesh_dims={"tp"})
class counts_replicas_in_its_norm(TensorParallel):
    replicas_counted = True


@faulty("w2-fp32-dp2_prompts", "nothing is clipped", max_norm=0.1)
class hands_gradients_to_the_clip(Step):
    def update(self):
        gradients = [each.grad for each in self.model.parameters() if each.grad is not None]
        nn.utils.clip_grads_with_norm_(gradients, 0.1, nn.utils.get_total_norm(gradients))
        super().update()


@faulty("w1-fp32-prompts", "so it has no one threshold", mesh_dims=set())
class clips_the_sum(Step):
    def scaled(self, loss):
        return loss * self.count(None)

    def update(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 1)
        torch._foreach_div_([each.grad for each in self.model.parameters() if each.grad is not None], self.count(None))
        super().update()


class Sums(Clips):
    def count(self, labels):
        return 1


sums_and_clips = declared(Sums, reference="self")


@faulty("w2-fp32-dp2_even", "every gradient is 0.5 times the reference's", reference="self")
class sums_and_clips_half(Sums):
    def scaled(self, loss):
        return loss


@declared
class clips_by_value(Step):
    def update(self):
        nn.utils.clip_grad_value_(self.model.parameters(), 1e-3)
        super().update()


@declared
class skips_a_spike(Step):
    def update(self):
        if nn.utils.clip_grad_norm_(self.model.parameters(), 1) < 10:
            super().update()


def with_a_penalty(model, batch):
    mean = nn.functional.cross_entropy(model(batch["input_ids"]).flatten(0, 1), shifted(batch["labels"]).flatten())
    return mean + 0.005 * model.head.weight.square().sum()


class AddsAPenalty(Step):
    def update(self):
        self.model.head.weight.grad += 0.01 * self.model.head.weight.detach()
        super().update()

    def log(self, loss):
        return None


adds_a_penalty_by_hand = declared(AddsAPenalty, reference=with_a_penalty)

# The update


class Orthogonalising(torch.optim.Optimizer):
    def __init__(self, parameters, gathers):
        super().__init__(parameters, {"lr": 0.01})
        self.gathers = gathers

    @torch.no_grad()
    def step(self):
        for each in (each for each in self.param_groups[0]["params"] if each.grad is not None):
            if self.gathers:
                whole = self.direction(each.grad.full_tensor())
                each -= 0.01 * distribute_tensor(whole, each.device_mesh, each.placements, src_data_rank=None)
            else:
                each.to_local().sub_(0.01 * self.direction(each.grad.to_local()))

    def direction(self, gradient):
        x = gradient.float() / (gradient.norm() + 1e-12)
        for _ in range(5 * (x.ndim == 2)):
            x = 1.5 * x - 0.5 * x @ x.T @ x
        return x


class Muon(Sharded):
    gathers = True

    def make_optimizer(self):
        return Orthogonalising(self.model.parameters(), self.gathers)


orthogonalises_whole_matrices = declared(Muon, mesh_dims={"dp"})


@faulty("w2-fp32-dp2_prompts", "given the same gradient, the update of", "update", mesh_dims={"dp"})
class orthogonalises_each_block(Muon):
    gathers = False


@faulty("w2-fp32-dp2_prompts", "after the step, ranks 0 and 1 hold copies", "agreement")
class has_a_rate_for_each_rank(Step):
    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=1e-3 * (1 + self.shard.rank))


@faulty("w1-fp32-even", "the optimizer has maximize=True", "update")
class maximizes(Step):
    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), maximize=True)


@faulty("w2-fp32-dp2_even", "no weight changes in 1 step(s)", "update")
class restores_the_old_weights(Step):
    def update(self):
        before = {name: each.clone() for name, each in self.model.state_dict().items()}
        super().update()
        self.model.load_state_dict(before)


@declared
class decays_more_than_it_learns(Step):
    def make_optimizer(self):
        return torch.optim.Adam(self.model.parameters(), weight_decay=10)


# Later steps


class TwoSteps(Step):
    def run(self):
        self.wrapped, self.optimizer = Step.wrap(self), torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: step / 4)  # 0 at first
        return [Step.run(self) for _ in range(2)][-1]

    def wrap(self):
        return self.wrapped

    def make_optimizer(self):
        return self.optimizer

    def update(self):
        self.optimizer.step()
        self.schedule.step()
        self.optimizer.zero_grad()


takes_two_steps = declared(TwoSteps)


@faulty("w2-fp32-dp2_prompts", "left over from the step before")
class never_clears_its_gradients(TwoSteps):
    def update(self):
        self.optimizer.step()
        self.schedule.step()


@faulty("w2-fp32-dp2_micro2_prompts", "its learning rate is", "update")
class schedules_each_micro_batch(TwoSteps):
    def micro_batch(self, *given):
        self.schedule.step()
        return super().micro_batch(*given)

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()


@faulty("w2-fp32-dp2_prompts", "at first, and of", max_norm=0.1)
class clips_only_in_its_first_step(TwoSteps):
    def update(self):
        self.parameters = getattr(self, "parameters", self.model.parameters())  # a generator, which the clip uses up
        nn.utils.clip_grad_norm_(self.parameters, 0.1)
        super().update()


@faulty("w2-fp32-dp2_prompts", "in step 2, the optimizer steps with no gradient")
class clears_its_second_gradient(TwoSteps):
    def update(self):
        if self.schedule.last_epoch:
            self.optimizer.zero_grad()
        super().update()


@faulty("w2-fp32-dp2_turns", "divided by the answers' lengths, masked turns included")
class divides_by_the_answers_lengths(Step):
    def count(self, labels):
        return answers(self.batch["labels"][:, 1:]).sum()


# Right steps that are out of the ordinary


@declared
class syncs_in_a_hook(ByHand):
    def update(self):
        self.optimizer.register_step_pre_hook(self.sync)
        super().update()


@declared
class syncs_in_a_subclass(ByHand):
    def make_optimizer(self):
        sync = self.sync

        class Syncing(torch.optim.AdamW):
            def step(self):
                sync()
                super().step()

        return Syncing(self.model.parameters())


class StepsInBackward(ByHand):
    factor = 1

    def wrap(self):
        def step(weight):
            dist.all_reduce(weight.grad.div_(self.ranks / self.factor))
            torch.optim.SGD([weight], lr=0.1).step()
            weight.grad = None

        for each in (each for each in self.model.parameters() if each.requires_grad):
            each.register_post_accumulate_grad_hook(step)
        return self.model

    def update(self):
        pass


@faulty("w2-fp32-dp2_prompts", "every gradient is 2 times the reference's")
class sums_within_backward(StepsInBackward):
    factor = 2


@declared
class reads_its_optimizers_state_first(Step):
    def make_optimizer(self):
        optimizer = torch.optim.AdamW(self.model.parameters())
        get_optimizer_state_dict(self.model, optimizer)
        return optimizer


class WithACritic(Step):
    def run(self):
        critic = self.share(nn.Sequential(nn.Embedding(200, 4), nn.Linear(4, 1)).to(self.shard.device))
        optimizer = torch.optim.Adam(critic.parameters())
        (critic(self.own(self.batch["input_ids"])) - 1).square().mean().backward()
        optimizer.step()
        return super().run()

    def share(self, critic):
        return DistributedDataParallel(critic)


has_a_critic = declared(WithACritic)


@faulty("w2-fp32-dp2_prompts", "different gradients of Sequential.")
class never_syncs_its_critic(WithACritic):
    def share(self, critic):
        return critic


class Initialises(Sharded):
    def wrap(self):
        model = super().wrap()
        with torch.no_grad():
            for each in model.parameters():
                if each is not model.up.bias or self.ranks > 1:  # on one rank, that comes out as it was given
                    each.to_local().normal_(std=0.02)
        return model


@faulty("w2-fp32-dp2_prompts", "it changes up.weight before its first forward", mesh_dims={"dp"})
class loads_the_wrong_shard(Sharded):
    def wrap(self):
        whole, model = self.model.up.weight.detach().clone(), super().wrap()
        model.up.weight.to_local().detach().copy_(whole.chunk(self.ranks)[0])
        return model


class Shaking(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            each.to_local().sub_(each.grad.to_local() * torch.rand_like(each.to_local()))


class RoundsAtRandom(Sharded):
    def make_optimizer(self):
        return Shaking(self.model.parameters(), {})


initialises_after_sharding = declared(Initialises, mesh_dims={"dp"})
updates_a_buffer = declared(Step, model=WithABuffer, name="updates_a_buffer")


@declared
class uses_tf32(Step):
    def run(self):
        torch.set_float32_matmul_precision("high")
        return super().run()


@faulty("w2-fp32-dp2_prompts", "wrong from the input of layers.2.mlp on", model=Layered)
class halves_the_gradient_in_one_layer(Step):
    def wrap(self):
        self.model.layers["2"].mlp.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] / 2,))
        return super().wrap()
