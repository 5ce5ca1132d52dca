"""Random calls on which a back end's kernels must agree with torch ops in fp64, and with the host's judgement."""

import itertools
import math
import random

import torch
import torch.nn.functional as F

import impls
from impls import kernels
from impls._core import agreement, one_call
from impls._core.arguments import Keywords, checked
from impls.kernels import candidate_ops, headers, top_k_ops
from impls.kernels import interface as at

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def through_every_kernel(logits, soft_labels, target, cut, upstream, options):
    """As two ranks would take them, with the columns cut in two."""
    shards = [
        (
            logits[..., part],
            None if soft_labels is None else soft_labels[..., part],
            options._replace(vocab_start=start),
        )
        for start, part in ((0, slice(cut)), (cut, slice(cut, None)))
    ]
    messages = torch.cat([kernels.summarize(part, labels, target, own) for part, labels, own in shards])
    work = at.working_dtype(logits.dtype)
    upstream = [None if each is None else each.to(work) for each in upstream]
    gradients, softmaxes = [], []
    for part, labels, own in shards:
        results = kernels.finish(messages, target, own)
        mean, factor = kernels.total(results, None, work, own)
        gradients.append(kernels.gradient(part, labels, results, *upstream, factor, own))
        if options.with_softmax:
            softmaxes.append(kernels.gradient(part, None, results, None, None, None, own))
    outputs = [results[..., at.LOSS], mean.double(), *([results[..., at.ENTROPY]] if options.with_entropy else [])]
    outputs += [results[..., at.PREDICTION]] if options.with_predictions else []
    return outputs, torch.cat(gradients + softmaxes, -1).double()


def agree_on_random_rows(backend, trials, seed=0):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(trials):
        width = rng.choice([1, 3, 8, 17, 200, 600, 1023, 2048, 2049, 4099, 9001])
        tokens, step = rng.choice([(), (3,), (1, 2), (2, 3), (2, 1, 2)]), rng.choice([1, 1, 1, 2])
        dtype, classes = rng.choice(DTYPES), rng.choice([width, rng.randint(1, width)])
        logits = (torch.randn(*tokens, width * step) * rng.choice([1, 8])).to(dtype)[..., ::step]
        soft_labels = torch.rand(*tokens, width).to(rng.choice([dtype, torch.float64])) if rng.random() < 0.2 else None
        options = checked(
            logits,
            width,
            Keywords(
                label_smoothing=rng.choice([0, 0, 0.2]),
                class_weight=rng.choice([None, torch.rand(classes).to(dtype)]),
                ignore_index=-100 if soft_labels is None else None,
                reduction=rng.choice(["mean", "sum"]),
                temperature=rng.choice([1, 0.7, torch.rand(tokens) + 0.5]),
                softcap=rng.choice([None, None, 5.0]),
                z_loss=rng.choice([0, 0.01]),
                backend=backend,
                soft=soft_labels is not None,
                with_entropy=rng.random() < 0.5,
                with_softmax=rng.random() < 0.3,
                with_predictions=rng.random() < 0.5,
            ),
            vocab_size=classes,
        )
        cut, masked = (
            rng.choice([0, width, rng.randint(0, width)]),
            0 if at.spreads(options) else rng.randrange(classes),
        )
        logits[..., :masked] = -math.inf
        edges = [column for column in (masked, cut - 1, cut, classes - 1) if masked <= column < classes]
        ids = [rng.choice([*edges, -100]) if options.ignores else 0 for _ in range(math.prod(tokens))]
        upstream = torch.randn(len(ids)), torch.randn(2 * len(ids))[::2] if options.with_entropy else None
        call = soft_labels, torch.tensor(ids).view(tokens), cut, upstream

        outputs, rows = through_every_kernel(logits, *call, options)
        right_outputs, right_rows = through_every_kernel(logits.double(), *call, options._replace(backend="torch"))
        torch.testing.assert_close(outputs, right_outputs, rtol=2e-5, atol=2e-5, equal_nan=all(i == -100 for i in ids))
        if backend == "native" and soft_labels is None:
            mean = one_call.loss(logits, call[1], options)
            torch.testing.assert_close(mean.double(), right_outputs[1], rtol=2e-5, atol=2e-5, equal_nan=True)
        torch.testing.assert_close(rows, right_rows, rtol=max(2e-5, torch.finfo(dtype).eps), atol=2e-5)


def propagates_as_torch_does(backend):
    """Each row is a case: its logits, its target and its upstream gradient."""
    nan, inf = math.nan, math.inf
    rows = [
        [1, 2, 3],
        [1, 2, nan],
        [nan, 2, 3],
        [nan] * 3,
        [1, 2, inf],
        [inf, 2, 3],
        [-inf, 2, 3],
        [1, 2, -inf],
        [-inf] * 3,
    ]
    cases = [(row, target, upstream) for row in rows for target in (0, -100) for upstream in (1, 0, nan, inf)]
    logits, target, upstream = (torch.tensor(each) for each in zip(*cases, strict=True))
    for weight, smoothing in [(None, 0.0), (None, 0.1), (None, 1.0), (torch.tensor([0.0, 1, 1]), 0.0)]:
        options = {"class_weight": weight, "backend": backend}
        loss = impls.vocab_parallel_cross_entropy(logits.requires_grad_(), target, smoothing, **options)
        kept = torch.where(target[:, None] == 0, logits, 0)  # torch's own gradient is NaN in an ignored row of NaN
        right = F.cross_entropy(kept, target, weight, reduction="none", label_smoothing=smoothing)
        torch.testing.assert_close(loss, right, equal_nan=True)
        got, right = (torch.autograd.grad(each, logits, upstream)[0] for each in (loss, right))
        # Which of NaN and the infinities comes of an infinite upstream gradient depends on the order of operations.
        torch.testing.assert_close(got.nan_to_num(7, 7, 7), right.nan_to_num(7, 7, 7))


def judges_as_the_host_does(backend, trials):
    rng, verdicts, target = random.Random(0), set(), torch.zeros(1, dtype=torch.long)
    for _ in range(trials):
        ranks = rng.choice([1, 2, 2, 3, 3, 40])
        sizes, right = [rng.randrange(4) for _ in range(ranks)], 3 * ranks
        rows = [
            [
                sum(sizes[:rank]) + rng.choice([0] * 2 * right + [-1, 1]),
                size,
                rng.choice([0] * 2 * right + [-1]),
                rng.randrange(3),
                rng.choice([1] * 2 * right + [0]),
                *(rng.choice([7] * 4 * right + [8]) for _ in range(at.SETTINGS, at.HEADER)),
            ]
            for rank, size in enumerate(sizes)
        ]
        rng.shuffle(rows)
        near = [0, 0, sum(sizes), sum(sizes), sum(sizes) + 1, max(1, sum(sizes) - 1)]
        options, table = (
            checked(torch.empty(0), None, Keywords(backend=backend))._replace(raises=False),
            torch.tensor(rows).double(),
        )
        if rng.random() < 0.5:
            length, weights = None, rng.choice(near)
            class_weight = torch.ones(weights).double() if weights else None
            options = options._replace(vocab_size=rng.choice(near), class_weight=class_weight)
            messages = torch.cat([table, torch.ones(ranks, at.STATISTICS)], 1)
            loss = kernels.finish(messages, target, options)[0, at.LOSS]
        else:
            length, options = rng.choice(near[2:]), options._replace(vocab_size=rng.choice([2, 3]))
            loss, _ = kernels.total(torch.cat([torch.ones(ranks, 2), table], 1), length, torch.float32, options)
        try:
            headers.check(rows, length, options)
            assert loss.isfinite(), (rows, length, options)
        except ValueError:
            assert loss.isnan(), (rows, length, options)
        verdicts.add((length is None, bool(loss.isnan())))
    assert len(verdicts) == 4


def sends_the_checksums_of_torch_ops(backend):
    """So that ranks with different back ends agree. Each input differs from the last, and so must its checksums."""
    torch.manual_seed(0)
    seen = set()
    for tokens, k in itertools.product((1, 5, 1100), (1, 40)):
        logits, ids = torch.zeros(tokens, 50), torch.rand(tokens, 50).argsort(-1)[:, :k]
        target, teacher = ids[:, 0].masked_fill(torch.arange(tokens) % 4 == 3, -100), -5 - torch.rand(tokens, k)
        tensors = {"temperature": torch.rand(tokens) + 1, "class_weight": torch.rand(50)} if k > 1 else {}
        options = checked(logits, 50, Keywords(ignore_index=-100, **tensors))
        options = agreement.compared(options, target, 1.0, {"combine": "same"})
        own, right = (
            torch.stack(
                [
                    kernels.summarize(logits, None, target, given)[: at.HEADER],
                    candidate_ops.locate(ids, target, True, 50, given)[-1],
                    top_k_ops.top_k_message(logits, teacher, ids, target.clamp(-1, 0), "raw", given)[0][: at.HEADER],
                ]
            )
            for given in (options._replace(backend=backend), options._replace(backend="torch"))
        )
        assert torch.equal(own[:, at.SETTINGS :], right[:, at.SETTINGS :])
        assert not seen & set(own[:, at.TOKENS].tolist())
        seen |= set(own[:, at.TOKENS].tolist())
