"""The pieces that the correct and the faulty steps share. All of them are right."""

import torch
import torch.distributed as dist
import torch.nn.functional as F


def block(batch, index, parts):
    return {key: value.chunk(parts)[index] for key, value in batch.items()}


def micro(batch, shard, micro_batches=1):
    mine = block(batch, shard.mesh.get_local_rank("dp"), shard.mesh["dp"].size())
    return [block(mine, index, micro_batches) for index in range(micro_batches)]


def mask(batch):
    return batch["labels"][:, 1:] != -100


def count(batch):
    return mask(batch).sum()


def shifted(batch):
    return F.pad(batch["labels"][:, 1:], (0, 1), value=-100)


def losses(logits, targets):
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)


def token_losses(model, batch):
    return losses(model(batch["input_ids"])[:, :-1], batch["labels"][:, 1:])


def summed(value, group=None):
    value = value.detach().clone()
    dist.all_reduce(value, group=group)
    return value


def sum_gradients(parameters, group=None):
    for parameter in parameters:
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad, group=group)


def update(model):
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1).step()


def lora_llama(vocab_size):
    import peft
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        use_cache=False,
    )
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)


def with_old_log_probs(batch, model):
    """The offsets put some ratios on each side of the clip, and none near it."""
    with torch.no_grad():
        now = -token_losses(model, batch)
    offsets = now.new_tensor([0.0, 0.6, -0.05, -0.6, 0.05])
    return {**batch, "old": now + offsets[torch.arange(now.numel(), device=now.device).view_as(now) % 5]}


def clipped(model, batch):
    ratio = (-token_losses(model, batch) - batch["old"]).exp()
    advantages = batch["advantages"][:, None]
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) * mask(batch)


def answer_means(model, batch):
    return clipped(model, batch).sum(1) / mask(batch).sum(1).clamp(min=1)


def answers(batch):
    return mask(batch).any(1).sum()


def grpo(model, batch):
    """The mean over the rows that have an answer of each answer's mean."""
    return answer_means(model, batch).sum() / answers(batch).clamp(min=1)
