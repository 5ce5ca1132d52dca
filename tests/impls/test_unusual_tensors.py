"""Kernels read memory by its address, so a tensor whose memory is not its values must never reach one."""

import ast
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

import impls


class Wrapper(torch.Tensor):
    """A subclass with no memory of its own, as a pending collective's result or a quantised tensor is."""

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, op(*args, **kwargs))


def unwrapped(tensor):
    return tensor.inner if isinstance(tensor, Wrapper) else tensor


# Each gives a disguised tensor, and a plain one with the same values.
DISGUISES = {
    "negated": lambda tensor: (torch._neg_view(-tensor), tensor),
    "wrapped": lambda tensor: (Wrapper(tensor), tensor),
    "zero": lambda tensor: (torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype), torch.zeros_like(tensor)),
}


def arguments():
    torch.manual_seed(0)
    shapes = {"logits": (3, 5), "hidden": (3, 4), "weight": (5, 4), "class_weight": (5,), "temperature": (3,)}
    made = {name: torch.rand(shape) + 0.5 for name, shape in shapes.items()}
    return made | {"target": torch.tensor([1, 4, 2]), "upstream": torch.randn(3)}


def loss_and_gradient(fused, logits, hidden, weight, target, upstream, **options):
    leaf = (hidden if fused else logits).detach().requires_grad_()
    if fused:
        loss = impls.linear_cross_entropy(leaf, weight, target, label_smoothing=0.1, **options)
    else:
        loss = impls.vocab_parallel_cross_entropy(leaf, target, 0.1, **options)
    return unwrapped(loss).detach(), unwrapped(torch.autograd.grad(loss, leaf, upstream)[0])


@pytest.mark.parametrize("fused", [False, True], ids=["vocab", "linear"])
@pytest.mark.parametrize(
    ("name", "disguise"),
    [(name, disguise) for name in arguments() for disguise in DISGUISES if (name, disguise) != ("temperature", "zero")],
)
def test_a_disguised_argument_gives_what_its_values_give(name, disguise, fused):
    disguised, plain = DISGUISES[disguise](arguments()[name])
    torch.testing.assert_close(
        loss_and_gradient(fused, **arguments() | {name: disguised}),
        loss_and_gradient(fused, **arguments() | {name: plain}),
    )


@pytest.mark.parametrize("name", ["logits", "target", "class_weight"])
@pytest.mark.parametrize("disguise", DISGUISES)
def test_so_does_a_sum_of_whole_logits(name, disguise):
    given = {name: arguments()[name] for name in ("logits", "target", "class_weight")}
    disguised, plain = (
        impls.vocab_parallel_cross_entropy(**given | {name: each}, reduction="sum")
        for each in DISGUISES[disguise](given[name])
    )
    torch.testing.assert_close(unwrapped(disguised), plain)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("kept_bytes", [0, 56])
@pytest.mark.parametrize("inplace", [False, True])
def test_logits_freed_before_backward_are_named(backend, kept_bytes, inplace):
    logits = torch.randn(3, 5, requires_grad=True) * 1
    loss = impls.vocab_parallel_cross_entropy(
        logits, torch.tensor([1, 4, 2]), backend=backend, inplace_backward=inplace
    )
    logits.untyped_storage().resize_(kept_bytes)
    with pytest.raises(RuntimeError, match="storage of the logits was freed"):
        loss.sum().backward()


def test_a_weight_freed_before_backward_is_named():
    weight = torch.randn(5, 4, requires_grad=True)
    loss = impls.linear_cross_entropy(torch.randn(3, 4), weight, torch.tensor([1, 4, 2]))
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage of the weight was freed"):
        loss.sum().backward()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("transform", "words"),
    [
        (lambda function, *inputs: torch.jit.trace(function, inputs), "torch.jit.trace cannot"),
        (lambda function, *inputs: torch.func.functionalize(function)(*inputs), "functorch transforms"),
        (lambda function, *inputs: torch.func.vmap(function)(*inputs), "functorch transforms|vmap"),
        (lambda function, *inputs: torch.func.grad(lambda x: function(x, inputs[1]).sum())(inputs[0]), "functorch"),
    ],
    ids=["jit.trace", "functionalize", "vmap", "func.grad"],
)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_transform_that_cannot_see_the_kernels_is_refused(transform, words, reduction):
    def loss(logits, target):
        return impls.vocab_parallel_cross_entropy(logits, target, reduction=reduction)

    with pytest.raises(RuntimeError, match=words):
        transform(loss, torch.randn(3, 5), torch.tensor([1, 4, 2]))


def test_a_graph_from_make_fx_is_right_on_other_inputs():
    def mean(logits, target):
        return impls.vocab_parallel_cross_entropy(logits, target, reduction="mean")

    graph = make_fx(mean)(torch.zeros(3, 5), torch.tensor([0, 0, 0]))
    logits, target = torch.randn(3, 5), torch.tensor([1, -100, 2])
    torch.testing.assert_close(graph(logits, target), F.cross_entropy(logits, target))


def test_sparse_logits_are_refused():
    with pytest.raises(TypeError, match="dense"):
        impls.vocab_parallel_cross_entropy(torch.eye(2).to_sparse(), torch.tensor([0, 1]))


def private_names(path):
    """Names with one leading underscore that the file imports, or takes from anything but ``self``."""
    for node in ast.walk(ast.parse(path.read_text())):
        names = []
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            names = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = ".".join([getattr(node, "module", ""), *(alias.name for alias in node.names)]).split(".")
        # A named tuple's own API only looks private, and _core is our own package.
        yield from (
            name
            for name in names
            if name[:1] == "_" != name[1:2] and name not in ("_replace", "_asdict", "_fields", "_core")
        )


def test_one_module_holds_every_use_of_a_private_api():
    users = {path.name for path in Path(impls.__file__).parent.rglob("*.py") if any(private_names(path))}
    assert users == {"torch_internals.py"}
