"""Cross-entropy of a linear layer's output, which is never held whole."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from impls import groups, torch_internals, validation
from impls.linear_autograd import Recomputed, SinglePass, check_linear, chunk_size_for, flat
from impls.options import Options, checked, class_ids


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    group: ProcessGroup | None = None,
    bias: Tensor | None = None,
    chunk_size: int | None = None,
    recompute: bool = False,
    skip_ignored: bool | None = None,
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "none",
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    validate: bool = False,
    backend: str = "auto",
) -> Tensor:
    """``F.cross_entropy(F.linear(hidden, weight, bias), target)``, with ``chunk_size`` rows of logits at a time.

    A mean or sum takes three matrix products: forward makes the gradients too, and with a group it has an
    all-gather for each chunk. Per-token losses take four: backward makes the chunks again, and forward has
    one all-gather. Either way backward has one all-reduce, of the hidden gradient. The products of a frozen
    input are skipped, and an ignored token's hidden state reaches nothing, even if it is NaN.

    Args:
        hidden: ``[..., D]``, the same on every rank.
        weight: ``[width, D]``, this rank's classes. Under autocast its dtype may differ from ``hidden``'s.
        target: ``[...]``, global class ids, the same on every rank.
        group: the ranks that share the vocabulary, or None if the weight is whole.
        bias: ``[width]``.
        chunk_size: by default 512 on a CPU, and 4096 elsewhere. With an all-gather for each chunk, it must be
            the same on every rank.
        recompute: take four products and one all-gather for a mean or sum too, and hold no gradient between
            forward and backward.
        skip_ignored: leave ignored tokens out of the products. Counting them is a host sync, so the default is
            to do it only on a CPU. It is never done while compiling, or capturing a CUDA graph.

    The other arguments, the result and the errors are those of ``vocab_parallel_cross_entropy``.
    """
    ranks = groups.explicit(group)
    try:
        check_linear(hidden, weight, bias, target, chunk_size)
        width = weight.shape[0]
        options = checked(
            hidden,
            None if ranks else width,
            label_smoothing=label_smoothing,
            class_weight=class_weight,
            ignore_index=ignore_index,
            reduction=reduction,
            vocab_start=groups.shard_start(ranks, width, vocab_start),
            vocab_size=vocab_size,
            temperature=temperature,
            softcap=softcap,
            z_loss=z_loss,
            validate=validate,
            backend=backend,
        )
    except (TypeError, ValueError) as error:
        validation.refuse(error, ranks if validate else (), hidden)
        raise

    # The collectives follow from these, so none depends on what only this rank has, such as a frozen weight.
    trains, chunk_size = torch.is_grad_enabled(), chunk_size_for(hidden, chunk_size)
    single_pass = trains and not recompute and SinglePass.suits(hidden, options)
    skips = options.ignores and (hidden.is_cpu if skip_ignored is None else skip_ignored) and _may_read(target)
    if validate:
        facts = {"hidden's shape": list(hidden.shape), "hidden.requires_grad": trains and hidden.requires_grad}
        facts |= {"target": target, "temperature": temperature, "skip_ignored": skips}
        facts |= {"recompute": not single_pass, "chunk_size": chunk_size if single_pass else None}
        target = validation.agree(facts, options, ranks, target)

    target, kept = class_ids(target), None
    if skips:
        kept = (target.flatten() != options.ignore_index).nonzero().flatten()
    elif trains and options.ignores:  # the logits' gradient is 0 there, but 0 times NaN is NaN
        hidden = torch.where((target != options.ignore_index).unsqueeze(-1), hidden, 0)
    function = SinglePass if single_pass else Recomputed
    if kept is None or len(kept) == target.numel():
        return function.apply(hidden, weight, bias, target, ranks, chunk_size, options)
    hidden, ids = flat(hidden).index_select(0, kept), target.flatten()[kept]
    loss = function.apply(hidden, weight, bias, ids, ranks, chunk_size, _of_tokens(options, kept))
    return loss.new_zeros(target.numel()).index_copy(0, kept, loss).view(target.shape) if reduction == "none" else loss


def _may_read(target: Tensor) -> bool:
    """Whether the host can see its values now, and no graph is being recorded that would keep them."""
    if torch.compiler.is_compiling() or get_proxy_mode() is not None or not torch_internals.is_plain(target):
        return False
    return not (target.device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def _of_tokens(options: Options, tokens: Tensor) -> Options:
    temperature = options.token_temperature
    return options if temperature is None else options._replace(token_temperature=temperature[tokens])
