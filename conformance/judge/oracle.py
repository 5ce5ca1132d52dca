"""The right answer: ``F.cross_entropy`` on the whole logits, and autograd for its gradient.

Run in fp64 it is the oracle. Run in the case's dtype, it shows how much error PyTorch itself has there.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.cases.case import Case
from conformance.cases.inputs import Inputs


@dataclass(frozen=True)
class Answer:
    """In fp64 on the CPU, with the tokens flattened to ``[N]``."""

    outputs: dict[str, Tensor]  # by returned value
    token_losses: Tensor
    gradient: Tensor  # [N, columns], to the logits before any option acts


def raw_logits(inputs: Inputs) -> Tensor:
    """``[N, columns]`` in fp64, from the very values that the implementation got."""
    tensors = inputs.tensors
    if "logits" in tensors:
        return tensors["logits"].double().reshape(-1, tensors["logits"].shape[-1])
    return tensors["hidden"].double().reshape(-1, tensors["hidden"].shape[-1]) @ tensors["weight"].double().T


def smoothing(case: Case) -> float:
    """PyTorch's ``label_smoothing`` that gives the same target distribution as the case's convention."""
    amount, classes = float(case.options.get("label_smoothing", 0.0)), case.real_classes
    return amount * classes / (classes - 1) if amount and case.conventions["smoothing"] == "others" else amount


def kept(case: Case, inputs: Inputs) -> Tensor:
    if case.targets == "soft":
        return torch.ones(case.tokens, dtype=torch.bool).reshape(-1)
    return inputs.target.reshape(-1) != inputs.options.get("ignore_index", -100)


def denominator(case: Case, inputs: Inputs) -> Tensor:
    """What the summed loss is divided by."""
    live = kept(case, inputs)
    if case.reduction != "mean":
        return torch.ones((), dtype=torch.float64)
    if "class_weight" in inputs.options and case.targets != "soft":
        return inputs.options["class_weight"].double()[inputs.target.reshape(-1)[live].long()].sum()
    return live.sum().double()


def solve(case: Case, inputs: Inputs, raw: Tensor, dtype: torch.dtype, device: str = "cpu") -> Answer:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype)

    options = inputs.options
    with torch.enable_grad():
        leaf = logits = cast(raw).detach().requires_grad_()
        if "bias" in inputs.tensors:
            logits = logits + cast(inputs.tensors["bias"])
        if (temperature := options.get("temperature")) is not None:
            logits = logits / (cast(temperature).reshape(-1, 1) if torch.is_tensor(temperature) else temperature)
        if cap := options.get("softcap"):
            logits = cap * torch.tanh(logits / cap)
        logits = logits[:, : case.real_classes]

        outputs, token_losses = _outputs(case, inputs, logits)
        upstream = [cast(value).reshape(outputs[name].shape) for name, value in inputs.upstream.items()]
        (gradient,) = torch.autograd.grad([outputs[name] for name in inputs.upstream], leaf, upstream)
    if "softmax" in outputs:
        outputs["softmax"] = F.pad(outputs["softmax"], (0, raw.shape[1] - case.real_classes))
    if case.reduction == "mean" and denominator(case, inputs) == 0:
        gradient = torch.zeros_like(gradient)
        if case.conventions["all_ignored"] == "zero":
            outputs["loss"] = torch.zeros(())
    whole = {name: value.detach().cpu().double() for name, value in outputs.items()}
    return Answer(whole, token_losses.detach().cpu().double(), gradient.cpu().double())


def _outputs(case: Case, inputs: Inputs, logits: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    options, live = inputs.options, kept(case, inputs).to(logits.device)
    if case.targets == "soft":
        target = inputs.target.to(logits).reshape(logits.shape)
    else:
        target = torch.where(live, inputs.target.to(logits.device, torch.int64).reshape(-1), -100)
    weight = options["class_weight"].to(logits) if "class_weight" in options else None

    def loss(reduction: str) -> Tensor:
        value = F.cross_entropy(logits, target, weight, reduction=reduction, label_smoothing=smoothing(case))
        if options.get("z_loss"):
            z = torch.where(live, options["z_loss"] * logits.logsumexp(1) ** 2, 0)
            value = value + (z if reduction == "none" else z.sum() / denominator(case, inputs).item())
        return value

    token_losses = loss("none")
    outputs = {}
    if "loss" in case.returns:
        outputs["loss"] = token_losses if case.reduction == "none" else loss(case.reduction)
    if "log_probs" in case.returns:
        outputs["log_probs"] = -F.cross_entropy(logits, target, reduction="none")
    if "entropy" in case.returns:
        log_p = logits.log_softmax(1)
        outputs["entropy"] = -(log_p.exp() * log_p.masked_fill(log_p.isinf(), 0)).sum(1)
    if "softmax" in case.returns:
        outputs["softmax"] = logits.softmax(1)
    return outputs, token_losses
