"""Whatever a fused model does with its logits, it gets its own result. A toy model stands in for transformers'."""

import copy
import functools
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import impls
from tests.marks import slow

IDS = torch.randint(9, (2, 6), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(torch.arange(6) < torch.tensor([[1], [3]]), -100)


def ForCausalLMLoss(logits, labels, vocab_size):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


def unchanged(logits):
    return logits


class Toy(nn.Module):
    """``before`` changes the logits on their way to the loss, and ``after`` makes a further term of them."""

    def __init__(self, before=unchanged, after=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm, self.head = nn.Embedding(11, 4), nn.LayerNorm(4), nn.Linear(4, 11)
        self.before, self.after, self.loss_function = before, after, ForCausalLMLoss

    def get_output_embeddings(self):
        return self.head

    def forward(self, ids, labels=None):
        logits = self.before(self.head(self.norm(self.embed(ids))))
        if labels is None:
            return (logits,)
        loss = self.loss_function(logits, labels, None)
        return loss if self.after is None else loss + self.after(logits), logits


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def masked_in_place(logits):
    logits[..., 10] = -30.0
    return logits


def written_through_a_view(logits):
    logits[..., :5].mul_(3)
    return logits


def viewed_and_then_written(logits):
    view = logits[..., :10]
    logits.mul_(3)
    return view


def scaled_and_then_written(logits):
    scaled = logits * 2
    logits.add_(torch.arange(11))
    return scaled


def read_without_gradients(logits):
    with torch.no_grad():
        largest = logits.abs().max()
    return logits / largest


def with_a_gradient_hook(logits):
    if logits.requires_grad:
        logits.register_hook(lambda gradient: gradient * torch.arange(11))
    return logits


FUSED = {
    "nothing": unchanged,
    "scale": lambda logits: 3 * logits / 0.7,
    "cap": lambda logits: torch.tanh(logits.float() * 3 / 0.8) * 0.8,
    "scale after a cap": lambda logits: logits.tanh().contiguous().mul(2).div(0.3),
    "cut": lambda logits: (logits * 2)[..., : logits.shape[-1] - 2],
    "move": lambda logits: logits.to(logits.device, non_blocking=True).to(dtype=logits.dtype),
    "sum": lambda logits: logits + logits * 0.5,
}
REAL = {
    "negative scale": lambda logits: logits * -2,
    "scale by a tensor": lambda logits: torch.linspace(1, 2, 11) * logits,
    "reciprocal": lambda logits: 1 / (logits.exp() + 1),
    "rounding division": lambda logits: logits + torch.div(logits, 0.3, rounding_mode="floor"),
    "two caps": lambda logits: (logits.tanh() * 3).tanh(),
    "sum after a cap": lambda logits: logits.tanh() + logits,
    "narrower dtype": lambda logits: logits.to(torch.bfloat16).float(),
    "in a list": lambda logits: torch.cat([logits, logits], -1),
    "by keyword": lambda logits: torch.sigmoid(input=logits),
    "masked in place": masked_in_place,
    "written through a view": written_through_a_view,
    "viewed and then written": viewed_and_then_written,
    "scaled and then written": scaled_and_then_written,
}
ONLY_EAGER = {
    "custom function": Doubled.apply,
    "read without gradients": read_without_gradients,
    "gradient hook": with_a_gradient_hook,
    "around __torch_function__": lambda logits: torch.as_tensor(logits, dtype=torch.float64).float() * 2,
}


def step(model):
    """Return a step's loss and gradients, and what fuse_head warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loss = model(IDS, labels=LABELS)[0]
    loss.backward()
    gradients = [
        each.grad.full_tensor() if isinstance(each.grad, DTensor) else each.grad for each in model.parameters()
    ]
    model.zero_grad()
    return (loss.detach(), gradients), [str(each.message) for each in caught if "fuse_head" in str(each.message)]


@pytest.mark.parametrize("name", FUSED | REAL | ONLY_EAGER)
def test_any_use_of_the_logits_gives_the_models_own_result(name):
    before = (FUSED | REAL | ONLY_EAGER)[name]
    plain, fused = Toy(before), impls.fuse_head(Toy(before))
    got, warned = step(fused)
    torch.testing.assert_close(got, step(plain)[0])
    assert len(warned) == (name not in FUSED)
    assert not step(fused)[1]  # it warns once
    with torch.no_grad():
        assert torch.equal(fused(IDS, labels=LABELS)[1], plain(IDS)[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", FUSED | REAL)
def test_the_same_in_one_compiled_graph(name):
    torch.compiler.reset()
    before, backend = (FUSED | REAL)[name], "aot_eager" if name in ("cap", "masked in place") else "eager"
    plain, fused = Toy(before), torch.compile(impls.fuse_head(Toy(before)), fullgraph=True, backend=backend)
    got, warned = step(fused)
    torch.testing.assert_close(got, step(plain)[0])
    assert len(warned) == (name not in FUSED)
    if backend == "aot_eager":
        with torch.no_grad():
            torch.testing.assert_close(fused(IDS, labels=LABELS), plain(IDS, labels=LABELS))


@pytest.mark.slow
@pytest.mark.parametrize("name", ONLY_EAGER)
def test_what_compiled_code_cannot_follow_is_right_or_an_error(name):
    torch.compiler.reset()
    fused = torch.compile(impls.fuse_head(Toy(ONLY_EAGER[name])), backend="aot_eager")
    if name in ("gradient hook", "around __torch_function__"):
        torch.testing.assert_close(step(fused)[0], step(Toy(ONLY_EAGER[name]))[0])
    else:
        with pytest.raises(RuntimeError, match="fuse_head cannot follow"):
            step(fused)


@pytest.mark.slow
def test_a_graph_break_between_the_head_and_the_loss_keeps_them_fused():
    torch.compiler.reset()
    before = torch.compiler.disable(FUSED["cap"])
    got, warned = step(torch.compile(impls.fuse_head(Toy(before)), backend="aot_eager"))
    torch.testing.assert_close(got, step(Toy(before))[0])
    assert not warned


def test_a_term_that_reads_the_logits_after_the_loss_has_its_gradient():
    def z_loss(logits):
        return logits.logsumexp(-1).square().mean()

    got, (warned,) = step(impls.fuse_head(Toy(after=z_loss)))
    torch.testing.assert_close(got, step(Toy(after=z_loss))[0])
    assert "`logsumexp`" in warned


def test_a_custom_function_of_logits_that_were_written_to_is_refused():
    with pytest.raises(RuntimeError, match="changed in place"):
        step(impls.fuse_head(Toy(lambda logits: Doubled.apply(masked_in_place(logits)))))


@pytest.mark.parametrize("name", ["scale", "cap"])
@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.6, "z_loss": 0.1}, {"softcap": 0.5}, {"temperature": torch.linspace(1, 2, 12).view(2, 6)}],
    ids=["temperature", "softcap", "temperatures"],
)
def test_options_apply_after_the_models_own_changes(name, options):
    plain = Toy(FUSED[name])
    plain.loss_function = lambda logits, labels, _: impls.next_token_cross_entropy(logits, labels, **options)
    torch.testing.assert_close(step(impls.fuse_head(Toy(FUSED[name]), **options))[0], step(plain)[0])


def test_the_head_keeps_its_own_autocast():
    class InFullPrecision(Toy):
        def forward(self, ids, labels):
            logits = self.head(self.norm(self.embed(ids)))
            with torch.autocast("cpu"):
                return self.loss_function(logits, labels, None), logits

    torch.testing.assert_close(step(impls.fuse_head(InFullPrecision()))[0], step(InFullPrecision())[0])
    with torch.autocast("cpu"), torch.no_grad():
        got, right = impls.fuse_head(Toy())(IDS, labels=LABELS)[1], Toy()(IDS)[0]
    assert got.dtype == torch.bfloat16
    assert torch.equal(got, right)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_an_evaluations_logits_are_made_only_when_read_and_with_the_weight_of_their_time(mode):
    model = impls.fuse_head(Toy(FUSED["cap"])).eval()
    right = model(IDS)[0]
    with mode():
        logits = model(IDS, labels=LABELS)[1]
    assert (logits.shape, logits.float().dtype) == (right.shape, right.dtype)
    assert logits.deferred.is_pending
    model.head.weight.data.zero_()
    assert torch.equal(logits, right)
    assert logits.requires_grad == (mode is torch.enable_grad)
    assert torch.equal(pickle.loads(pickle.dumps(logits)), right)


def test_logits_that_a_hook_kept_from_a_past_step_are_refused():
    model, kept = impls.fuse_head(Toy()), []
    model.head.register_forward_hook(lambda module, given, logits: kept.append(logits))
    step(model)
    with pytest.raises(RuntimeError, match="kept from inside a forward pass"):
        kept[0].sum()


def test_a_gradient_hook_that_comes_too_late_is_refused():
    with pytest.raises(RuntimeError, match="would miss their gradient"):
        step(impls.fuse_head(Toy(after=lambda logits: with_a_gradient_hook(logits).sum())))


def test_an_interrupted_step_leaves_the_next_call_its_plain_logits():
    def interrupt(logits):
        raise KeyboardInterrupt

    model = impls.fuse_head(Toy(after=interrupt)).eval()
    with pytest.raises(KeyboardInterrupt):
        model(IDS, labels=LABELS)
    assert type(model(IDS)[0]) is torch.Tensor


def test_a_step_that_fails_leaves_the_head_as_it_was():
    model = impls.fuse_head(Toy())
    with pytest.raises(ValueError, match="class id"):
        model(IDS, labels=IDS + 20)
    assert type(model.head(torch.zeros(4))) is torch.Tensor


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: model(IDS), "had no `labels=`"),
        (lambda model: model(IDS, LABELS), "not passed by keyword"),
        (lambda model: model.forward(IDS, labels=LABELS), "without its hooks"),
    ],
)
def test_a_training_step_that_goes_around_the_fused_loss_warns_once(call, cause):
    model = impls.fuse_head(Toy())
    with pytest.warns(UserWarning, match=f"fuse_head: .*{cause}") as caught:
        results = [call(model), call(model)]
    assert len(caught) == 1
    torch.testing.assert_close(results[1], call(Toy()))


def test_a_term_added_to_per_token_losses_is_refused():
    assert impls.fuse_head(Toy(), reduction="none")(IDS, labels=LABELS)[0].shape == LABELS.shape
    with pytest.raises(ValueError, match="every token would get all of it"):
        impls.fuse_head(Toy(after=lambda logits: 0.1), reduction="none")(IDS, labels=LABELS)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_can_be_unfused_on_its_own(duplicate):
    model = impls.fuse_head(Toy(), label_smoothing=0.5)
    twin = duplicate(model)
    torch.testing.assert_close(step(twin), step(model))
    assert impls.unfuse_head(twin) is twin
    assert type(twin.head) is nn.Linear
    torch.testing.assert_close(twin(IDS, labels=LABELS), Toy()(IDS, labels=LABELS), rtol=0, atol=0)
    assert model(IDS, labels=LABELS)[1] is None


def test_misuse_is_refused_with_its_cause():
    with pytest.raises(TypeError, match="fused already"):
        impls.fuse_head(impls.fuse_head(Toy()))
    with pytest.raises(ValueError, match="not one that fuse_head set"):
        impls.unfuse_head(Toy())
    with pytest.raises(TypeError, match="expected a transformers model"):
        impls.fuse_head(nn.Linear(1, 1))
    model = Toy()
    nn.utils.parametrizations.weight_norm(model.head)
    with pytest.raises(TypeError, match="got ParametrizedLinear"):
        impls.fuse_head(model)
    model = impls.fuse_head(Toy())
    model.loss_function = impls.causal_lm_loss
    with pytest.raises(RuntimeError, match="replaced after fuse_head"):
        step(model)


@pytest.mark.parametrize(
    "call",
    [
        lambda: impls.fuse_head(Toy(), z_los=0.1),
        lambda: impls.CausalLMLoss(z_los=0.1),
        lambda: functools.partial(impls.causal_lm_loss, z_los=0.1)(torch.zeros(2, 6, 11), LABELS),
    ],
    ids=["fuse_head", "CausalLMLoss", "partial"],
)
def test_a_misspelt_option_is_refused(call):
    with pytest.raises(TypeError, match="takes no 'z_los'"):
        call()


def test_a_models_own_keywords_are_no_misspelt_options():
    logits, theirs = Toy()(IDS)[0], dict.fromkeys(["cu_seq_lens_q", "cu_seqlens_q", "seq_idx", "pad_token_id"])
    right = impls.next_token_cross_entropy(logits, LABELS, z_loss=0.1)
    assert impls.CausalLMLoss(z_loss=0.1)(logits, LABELS, 11, **theirs) == right


def shard(model, plan, mesh):
    if plan.startswith("columns"):
        keywords = {"columns, gathered": {"output_layouts": Replicate()}, "columns, kept": {"use_local_output": False}}
        return parallelize_module(model, mesh, {"head": ColwiseParallel(**keywords.get(plan, {}))})
    if plan != "root":
        modules = [model.norm, model.head] if plan.startswith("tail") else model.head
        fully_shard(modules, mesh=mesh, reshard_after_forward=plan.endswith("freed"))
    return fully_shard(model, mesh=mesh, reshard_after_forward=True)


@pytest.mark.parametrize("plan", ["root", "tail", *map(slow, ["tail, freed", "head, freed", "columns, gathered"])])
def test_a_sharded_head_trains_and_evaluates_fused_before_or_after(on_ranks, plan):
    def run(rank):
        mesh = init_device_mesh("cpu", (2,))
        uses = [(FUSED["cap"], False), (FUSED["cap"], True), (REAL["two caps"], False), (Doubled.apply, False)]
        for before, recompute in uses:
            fuse = functools.partial(impls.fuse_head, recompute=recompute)
            right = step(shard(Toy(before), plan, mesh))[0]
            for model in (shard(fuse(Toy(before)), plan, mesh), fuse(shard(Toy(before), plan, mesh))):
                for _ in range(2):
                    got, warned = step(model)
                    torch.testing.assert_close(got, right)
                    assert not warned or before is not FUSED["cap"]
                with torch.no_grad():
                    torch.testing.assert_close(model(IDS, labels=LABELS), Toy(before)(IDS, labels=LABELS))
                torch.testing.assert_close(step(impls.unfuse_head(model))[0], got)

    on_ranks(2, run)


@pytest.mark.parametrize("plan", ["columns", "columns, kept"])
def test_a_head_whose_logits_stay_sharded_gives_the_whole_loss(on_ranks, plan):
    def run(rank):
        mesh = init_device_mesh("cpu", (2,))
        model = shard(impls.fuse_head(Toy(FUSED["cap"])), plan, mesh)
        torch.testing.assert_close(step(model)[0], step(Toy(FUSED["cap"]))[0])
        with torch.no_grad():
            torch.testing.assert_close(model(IDS, labels=LABELS)[1], model(IDS)[0], rtol=0, atol=0)

    on_ranks(2, run)


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["root", "tail", "head, freed", "columns"])
def test_a_sharded_head_can_be_compiled(on_ranks, plan):
    def run(rank):
        torch.compiler.reset()
        model = shard(impls.fuse_head(Toy(FUSED["cap"])), plan, init_device_mesh("cpu", (2,)))
        compiled = torch.compile(model, backend="aot_eager", fullgraph=plan == "columns")
        for _ in range(2):
            got, warned = step(compiled)
            torch.testing.assert_close(got, step(Toy(FUSED["cap"]))[0])
            assert not warned

    on_ranks(2, run)
