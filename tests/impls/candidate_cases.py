"""Random log-probs over candidates, against masking whole logits in fp64."""

import math
import random

import torch
import torch.nn.functional as F

import impls


def masked(logits, target, candidates, temperature=1.0, softcap=None):
    """The log-probs and the entropy, stacked."""
    kept, x = target != -100, logits.double() / torch.as_tensor(temperature).double()[..., None]
    x = softcap * torch.tanh(x / softcap) if softcap else x
    left_out = (candidates[..., None] != torch.arange(x.shape[-1])).all(-2) & kept[..., None]
    logs = x.masked_fill(left_out, -math.inf).log_softmax(-1)
    entropy = -(logs.exp() * logs.masked_fill(left_out, 0)).sum(-1)
    return torch.stack([logs.gather(-1, target.clamp(min=0)[..., None]).squeeze(-1), entropy]) * kept


def drawn(tokens, classes, k):
    """Targets and candidates with padding anywhere. The ignored tokens' candidates are nonsense."""
    ids = F.pad(torch.rand(*tokens, classes).argsort(-1), (0, k), value=-1)[..., :k]
    target = ids[..., 0].masked_fill(torch.rand(tokens) < 0.2, -100)
    ids[..., 1:] = ids[..., 1:].masked_fill(torch.rand(*tokens, k - 1) < 0.3, -1)
    ids = ids.gather(-1, torch.rand(ids.shape).argsort(-1))
    return target, torch.where(target[..., None] == -100, torch.randint(-9, 2 * classes, ids.shape), ids)


def agree_on_random_candidates(backend, count):
    for seed in range(count):
        choose = random.Random(seed).choice
        torch.manual_seed(seed)
        tokens, classes, k = choose([(), (1,), (3, 4), (300,)]), choose([1, 7, 70]), choose([1, 2, 9, 40])
        features = choose([1, 15, 64, 129] + [2100] * (tokens != (300,)))
        dtype = choose([torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64])
        hidden, weight = torch.randn(*tokens, 2 * features), torch.randn(features, classes) / features**0.5
        hidden, weight = (hidden[..., ::2], weight.T) if seed % 2 else (hidden[..., :features], weight.T.contiguous())
        factors = [each.to(dtype).requires_grad_() for each in (hidden, weight, torch.randn(classes))]
        target, candidates = drawn(tokens, classes, k)
        options = {"temperature": choose([1.0, 0.6, torch.rand(tokens) + 0.5]), "softcap": choose([None, None, 2.0])}
        upstream, logits = torch.randn(2, *tokens), F.linear(*factors).detach().requires_grad_()
        ours = {"candidates": candidates.to(choose([torch.int32, torch.int64])), "backend": backend, **options}
        ours |= {"group": None, "return_entropy": True}

        fused = impls.linear_log_probs(*factors[:2], target, bias=factors[2], **ours)
        wide = F.linear(*(each.double() for each in factors))
        for got, inputs, exact in (
            (fused, factors, wide),
            (impls.vocab_parallel_log_probs(logits, target, **ours), [logits], logits),
        ):
            pair = torch.stack(got), masked(exact, target, candidates, **options)
            torch.testing.assert_close(pair[0].double(), pair[1], rtol=1e-5, atol=1e-5, msg=f"seed {seed}")
            for own, right in zip(*(torch.autograd.grad((x * upstream).sum(), inputs) for x in pair), strict=True):
                allowed = max(2 * torch.finfo(dtype).eps, 1e-5) * (1 + right.abs().max().item())
                torch.testing.assert_close(own, right, rtol=0, atol=allowed, msg=f"seed {seed}")
