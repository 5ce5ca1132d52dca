"""A model's loss has the options that it was given: none comes from the model's call, and none is left out."""

import copy
import functools

import pytest
import torch
from torch import nn

import impls
from tests.impls.test_trainer_recipes import each_way_in, with_options
from tests.impls.tiny_models import IDS, LABELS, LORAS, model_of, with_lora

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:fuse_head")]

assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)

OPTIONS = {"temperature": 0.5, "z_loss": 0.1, "softcap": 1.0, "label_smoothing": 0.1, "reduction": "sum", "ahead": 2}
OPTIONS |= {"mean_over": "sequences", "class_weight": torch.linspace(1, 2, 50), "cu_seqlens": torch.tensor([0, 7, 9])}


@pytest.mark.parametrize("way_in", ["fuse_head", "CausalLMLoss", "causal_lm_loss"])
def test_keywords_that_the_model_ignores_stay_ignored(way_in):
    plain, ours = (model_of("llama", attn_implementation="eager") for _ in range(2))  # sdpa refuses a softcap
    if way_in == "causal_lm_loss":
        ours.loss_function = impls.causal_lm_loss
    else:
        with_options(way_in, ours)
    options = {name: value for name, value in OPTIONS.items() if name != "cu_seqlens"}
    for name, value in (options | {"temperatures": 0.5, "backend": "other"}).items():
        assert_close(ours(IDS, labels=LABELS, **{name: value}).loss, plain(IDS, labels=LABELS, **{name: value}).loss)


def test_a_partial_is_refused_as_a_loss_function():
    model = model_of("llama")
    model.loss_function = functools.partial(impls.causal_lm_loss, z_loss=0.1)
    with pytest.raises(TypeError, match=r"set impls\.CausalLMLoss"):
        model(IDS, labels=LABELS, temperature=0.5)


def test_a_loss_that_is_set_on_a_peft_wrapper_is_used():
    model = with_lora(model_of("llama"), **LORAS["off the head"])
    own, names, logits = model.loss_function, list(model.state_dict()), model(IDS).logits
    model.loss_function = impls.CausalLMLoss(z_loss=0.1)
    for each in (model, copy.deepcopy(model)):
        assert_close(each(IDS, labels=LABELS).loss, impls.next_token_cross_entropy(logits, LABELS, z_loss=0.1))
    assert list(model.state_dict()) == names
    model.get_base_model().loss_function = own
    assert_close(model(IDS, labels=LABELS).loss, own(logits, LABELS, 50))
    model(IDS).logits.sum().backward()


def test_a_loss_that_is_set_on_a_ddp_wrapper_is_used(on_ranks):
    def run(rank):
        model = nn.parallel.DistributedDataParallel(model_of("llama"))
        right = impls.next_token_cross_entropy(model.module(IDS).logits, LABELS, z_loss=0.1, group=None)
        model.loss_function = impls.CausalLMLoss(z_loss=0.1)
        assert_close(model(IDS, labels=LABELS).loss, right)

    pytest.importorskip("transformers")
    on_ranks(2, run)


def test_a_loss_can_be_replaced_and_a_module_that_calls_it_itself_keeps_it():
    model = model_of("llama")
    own, logits = model.loss_function, model(IDS).logits
    for z_loss in (0.1, 0.2):
        model.loss_function = impls.CausalLMLoss(z_loss=z_loss)
        assert_close(model(IDS, labels=LABELS).loss, impls.next_token_cross_entropy(logits, LABELS, z_loss=z_loss))
    model.loss_function = own
    task = nn.ModuleDict({"model": model})
    task.loss_function = loss = impls.CausalLMLoss(z_loss=0.1)
    assert (task.loss_function, model.loss_function) == (loss, own)


@each_way_in
@pytest.mark.parametrize("option", OPTIONS)
def test_training_on_another_loss_cannot_leave_an_option_out(way_in, option):
    model = with_options(way_in, model_of("llama"), **{option: OPTIONS[option]})
    for outputs_of in (model, model.forward, model.model):
        first = outputs_of(IDS)[0]  # which anyone may read
        with pytest.raises(RuntimeError, match=f"{option} would be left out"):
            first.sum().backward()


def test_a_loss_that_is_computed_and_then_dropped_cannot_leave_an_option_out():
    model = with_options("CausalLMLoss", model_of("llama"), z_loss=0.1)
    outputs = model(IDS, labels=LABELS)
    (outputs.loss + outputs.logits.mean()).backward()
    with pytest.raises(RuntimeError, match=r"z_loss would be left out.*none came from the loss"):
        model(IDS, labels=LABELS).logits.mean().backward()


@each_way_in
def test_the_caller_may_pass_the_logits_to_the_models_loss_itself(way_in):
    model = with_options(way_in, model_of("llama"), z_loss=0.1)
    right = torch.autograd.grad(model(IDS, labels=LABELS).loss, model.lm_head.weight)
    loss = model.loss_function(model(IDS).logits, LABELS, 50)
    with torch.no_grad():
        model(IDS)
    assert_close(torch.autograd.grad(loss, model.lm_head.weight), right)


@each_way_in
def test_a_call_without_labels_may_add_a_term_in_either_order(way_in):
    model = with_options(way_in, model_of("llama"), z_loss=0.1)
    (model(IDS).logits.mean() + model(IDS, labels=LABELS).loss).backward()
    loss = model(IDS, labels=LABELS).loss
    (loss + model(IDS).logits.mean()).backward()
    logits = model(IDS).logits
    with torch.no_grad():
        model(IDS, labels=LABELS)
    with pytest.raises(RuntimeError, match="z_loss would be left out"):
        logits.mean().backward()


@each_way_in
def test_the_call_may_describe_its_batch(way_in):
    model = with_options(way_in, model_of("llama"))
    assert_close(model(IDS, labels=LABELS, num_tokens=99).loss, model(IDS, labels=LABELS, num_items_in_batch=99).loss)
    boundaries = OPTIONS["cu_seqlens"]
    right = impls.next_token_cross_entropy(model(IDS).logits, LABELS, cu_seqlens=boundaries)
    assert_close(model(IDS, labels=LABELS, cu_seqlens=boundaries).loss, right)


@each_way_in
def test_a_trainers_count_may_be_below_the_true_one(way_in):
    """As under prompt tuning, whose virtual tokens give each row's first label a loss."""
    plain, ours = model_of("llama"), with_options(way_in, model_of("llama"))
    assert_close(*(model(IDS, labels=LABELS, num_items_in_batch=1).loss for model in (ours, plain)))
    with pytest.raises(ValueError, match="num_tokens"):
        ours(IDS, labels=LABELS, num_tokens=1)


@each_way_in
def test_an_evaluation_may_take_the_gradient_of_its_logits(way_in):
    models = model_of("llama").eval(), with_options(way_in, model_of("llama"), z_loss=0.1).eval()
    embeddings = models[0].get_input_embeddings()(IDS)
    assert_close(*(torch.autograd.grad(model(inputs_embeds=embeddings).logits.sum(), embeddings) for model in models))


def test_a_dropped_loss_is_noticed_where_ddp_looks_for_unused_parameters(on_ranks):
    def run(rank):
        model = with_options("CausalLMLoss", model_of("llama"), z_loss=0.1)
        wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        wrapped(IDS, labels=LABELS).loss.backward()
        with pytest.raises(RuntimeError, match="z_loss would be left out"):
            wrapped(IDS, labels=LABELS).logits.mean().backward()

    on_ranks(2, run)


def test_options_that_leave_the_loss_as_it_is_may_be_left_out():
    plain, fused = model_of("llama"), impls.fuse_head(model_of("llama"), chunk_size=4, z_loss=0.0, group=None)
    gradients = [torch.autograd.grad(each(IDS).logits.sum(), each.lm_head.weight) for each in (plain, fused)]
    assert_close(*gradients)


@each_way_in
def test_a_step_with_options_can_be_one_graph(way_in):
    torch.compiler.reset()
    model = with_options(way_in, model_of("llama"), z_loss=0.1, ahead=2)
    batch = {"input_ids": IDS, "labels": LABELS, "attention_mask": torch.ones_like(IDS), "position_ids": PACKED}
    right = model(**batch, use_cache=False).loss
    model.compile(fullgraph=True, backend="eager")
    loss = model(**batch, use_cache=False).loss
    loss.backward()
    assert_close(loss, right)


@each_way_in
def test_a_loop_of_ones_own_over_ranks_can_be_one_graph(way_in, on_ranks):
    def run(rank):
        torch.compiler.reset()
        model, count = model_of("llama"), (LABELS[:, 1:] != -100).sum()
        batch = {"input_ids": IDS[rank, None], "labels": LABELS[rank, None], "num_items_in_batch": count}
        right = 2 * model(**batch).loss
        with_options(way_in, model, dp_group=torch.distributed.group.WORLD, combine="mean")
        assert_close(torch.compile(model, fullgraph=True, backend="eager")(**batch, use_cache=False).loss, right)

    pytest.importorskip("transformers")
    on_ranks(2, run)


# Packed documents

PACKED, BOUNDARIES = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]]), torch.tensor([0, 4, 9])
each_option_by_document = pytest.mark.parametrize("option", [{"ahead": 2}, {"mean_over": "sequences"}], ids=min)


@each_way_in
@each_option_by_document
@pytest.mark.parametrize("mask", ["none", "ones", "padded", "4-D"])
def test_packed_position_ids_keep_documents_apart(way_in, option, mask):
    is_token = torch.arange(9) < torch.tensor([[9], [7 if mask == "padded" else 9]])
    masks = {"none": None, "4-D": torch.ones(2, 1, 9, 9, dtype=torch.bool).tril()}
    arguments = IDS, masks.get(mask, is_token.long()), PACKED * is_token
    model, labels = model_of("llama"), IDS.masked_fill(~is_token, -100)
    right = impls.next_token_cross_entropy(model(*arguments).logits, labels, cu_seqlens=BOUNDARIES, **option)
    with_options(way_in, model, **option)
    by_name = dict(zip(("input_ids", "attention_mask", "position_ids"), arguments, strict=True))
    assert_close(model(**by_name, labels=labels).loss, right)
    assert_close(model(*arguments, labels=labels).loss, right)


@each_option_by_document
@pytest.mark.parametrize("counts_padding", [False, True])
def test_padding_makes_no_documents(option, counts_padding):
    mask = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 1, 1, 1, 0]])
    positions = torch.arange(9)[None] if counts_padding else (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)
    model, labels = model_of("llama"), IDS.masked_fill(mask == 0, -100)
    right = impls.next_token_cross_entropy(model(IDS, mask, positions).logits, labels, **option)
    assert_close(impls.fuse_head(model, **option)(IDS, mask, positions, labels=labels).loss, right)


@each_way_in
def test_documents_that_cannot_be_seen_are_asked_for(way_in):
    model = with_options(way_in, model_of("llama"), ahead=2)
    with pytest.raises(ValueError, match="cu_seqlens="):
        model.forward(IDS, position_ids=PACKED, labels=IDS)
    right = model(IDS, position_ids=PACKED, labels=IDS).loss
    assert_close(model.forward(IDS, position_ids=PACKED, labels=IDS, cu_seqlens=BOUNDARIES).loss, right)


def test_documents_that_are_split_over_ranks_are_asked_for(on_ranks):
    def run(rank):
        options = {"ahead": 2, "sp_group": torch.distributed.group.WORLD, "combine": "same"}
        model, ids, own = model_of("llama"), IDS[:, :4], torch.arange(4)[None] + 4 * rank
        right = impls.next_token_cross_entropy(model(ids, position_ids=own).logits, ids, group=None, **options)
        assert_close(impls.fuse_head(model, **options)(ids, position_ids=own, labels=ids).loss, right)
        # Rank 0 has a document that starts within its part, and rank 1 one that starts at its edge.
        with pytest.raises(ValueError, match=r"under sp_group .* cu_seqlens="):
            model(ids, position_ids=torch.tensor([[0, 1, 0, 1], [0, 1, 2, 3]])[rank, None], labels=ids)

    pytest.importorskip("transformers")
    on_ranks(2, run)
