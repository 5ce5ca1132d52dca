"""Each loss as a function of its differentiable inputs, with every option on."""

import torch
from torch.distributed.tensor import DTensor, Shard

import impls

NAMES = ["vocab", "vocab_mean", "sequence", "linear", "linear_mean", "ppo", "mesh"]
NAMES += ["candidates", "linear_candidates", "sequence_mean", "reduce_tokens"]
TARGET = torch.tensor([[0, 4], [-100, 1], [2, 3]])
BAD_TARGET = torch.tensor([[0, 4], [-100, 1], [2, 99]])


def make(name, group, mesh=None, device="cpu", dtype=torch.float64, target=TARGET, **more):
    """The function and its inputs. Each rank has 3 steps and 5 classes of its own."""
    torch.manual_seed(0)
    ranks = 1 if group is None else group.size()
    classes = 5 if name == "sequence" else 5 * ranks

    def tensor(*shape):
        return torch.randn(shape).to(device, dtype).requires_grad_()

    target = target.to(device)
    options = {"label_smoothing": 0.1, "class_weight": tensor(classes).detach().abs(), "temperature": 0.7}
    options |= {"softcap": 3.0, "z_loss": 0.01} | more
    if name in ("vocab", "vocab_mean"):
        options["reduction"] = "mean" if name == "vocab_mean" else "none"
        return lambda x: impls.vocab_parallel_cross_entropy(x, target, group=group, **options), (tensor(3, 2, 5),)
    if name == "sequence":
        return lambda x: impls.vocab_sequence_parallel_cross_entropy(x, target, group, **options), (tensor(3, 2, 5),)
    if name == "mesh":

        def on_mesh(x):
            logits = DTensor.from_local(x, mesh, [Shard(2)], run_check=False)
            return impls.mesh_cross_entropy(logits, target, reduction="mean", **options).to_local()

        return on_mesh, (tensor(3, 2, 5),)
    if name in ("candidates", "linear_candidates", "reduce_tokens"):
        kept = torch.tensor([4, -1, 0, 3, 1, 2, classes - 1 if ranks > 1 else -1], device=device).expand(3, 2, 7)
        options = {
            "group": group,
            "candidates": kept,
            "temperature": 0.7,
            "softcap": 3.0,
            "return_entropy": True,
        } | more
        if name == "linear_candidates":
            inputs = tensor(3, 2, 4), tensor(5, 4), tensor(5)
            return lambda h, w, b: torch.stack(impls.linear_log_probs(h, w, target, bias=b, **options)), inputs

        def sampled(x):
            both = torch.stack(impls.vocab_parallel_log_probs(x, target, **options))
            if name == "candidates":
                return both
            return impls.reduce_tokens(
                both.sum(0), target != -100, sp_group=group, mean_over="sequences", combine="same"
            )

        return sampled, (tensor(3, 2, 5),)
    if name == "sequence_mean":
        labels, options = target.view(2, 3), options | {"class_weight": None, "ahead": 2, "mean_over": "sequences"}
        inputs = tensor(2, 3, 4), tensor(5, 4)
        return lambda h, w: impls.linear_next_token_cross_entropy(h, w, labels, group=group, **options), inputs
    if name == "ppo":
        module = impls.FusedLinearForPPO(4, group, **more)
        return lambda h, w: torch.stack(module(h, w, target.clamp(min=0), 0.7)), (tensor(3, 2, 4), tensor(5, 4))
    options |= {"group": group, "chunk_size": 4, "reduction": "mean" if name == "linear_mean" else "none"}
    inputs = tensor(3, 2, 4), tensor(5, 4), tensor(5)
    return lambda h, w, b: impls.linear_cross_entropy(h, w, target, bias=b, **options), inputs


def with_gradients(function, inputs):
    result = function(*inputs)
    return result, torch.autograd.grad((result * result).sum(), inputs)
