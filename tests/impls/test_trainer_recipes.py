"""Fused and unfused models get the same updates and predictions from real trainers. The recipes are the docs' own."""

import contextlib
import functools
import os
import re
import types
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

import impls
from tests.conftest import ROOT
from tests.impls import peak_memory
from tests.impls.tiny_models import LORAS, ROWS, model_of, no_warning_from_fuse_head, with_lora
from tests.rank_pool import Ranks

pytestmark = pytest.mark.slow

RECIPES = dict(
    re.findall(r"(?ms)^\*\*`?(\w+).*?```python\n(.*?)```", (ROOT / "docs/use-our-losses/huggingface.md").read_text())
)
SETTINGS = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0, "lr_scheduler_type": "constant"}
SETTINGS |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "use_cpu": True, "bf16": False}
SETTINGS |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
LEFT_UNFUSED = types.SimpleNamespace(fuse_head=lambda model: model, fuse_trainer=lambda trainer: trainer)

assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


@pytest.fixture
def settings(tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    return SETTINGS | {"output_dir": str(tmp_path)}


@pytest.fixture(scope="module")
def two_ranks():
    """Ranks of their own, because accelerate keeps its state in the process."""
    ranks = [Ranks(2)]

    def run(function):
        def as_under_torchrun(rank):
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
            os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
            return function()

        ranks[0] = ranks[0] if ranks[0].alive else Ranks(2)
        return ranks[0].run(as_under_torchrun)

    yield run
    ranks[0].close()


def trained(recipe, model, settings, library=impls, **names):
    """Run a recipe of the docs, and return its trainer."""
    names = {"impls": library, "model": model, "settings": settings, "dataset": ROWS} | names
    names |= {name: pytest.importorskip(name) for name in ("transformers", "peft", "trl") if f"{name}." in recipe}
    torch.manual_seed(0)
    with no_warning_from_fuse_head():
        exec(recipe, names)
    return names["trainer"]


def results_of(trainer, dataset=ROWS):
    """Return the trained parameters, the logged loss, and an evaluation's loss."""
    parameters = {
        name: (each.full_tensor() if isinstance(each, DTensor) else each).detach().clone()
        for name, each in trainer.model.named_parameters()
    }
    logged = trainer.state.log_history[-1]["train_loss"]
    return parameters, logged, trainer.evaluate(dataset)["eval_loss"]


def check_predictions(trainer, dataset=ROWS):
    """Check that the same weights predict the same bits, fused and unfused."""
    fused = trainer.predict(dataset)
    impls.unfuse_head(trainer.model)
    plain = trainer.predict(dataset)
    torch.testing.assert_close(fused.predictions, plain.predictions, rtol=0, atol=0)
    assert_close(fused.metrics["test_loss"], plain.metrics["test_loss"])


def compare(recipe, make_model, settings, **names):
    fused, plain = (trained(recipe, make_model(), settings, each, **names) for each in (impls, LEFT_UNFUSED))
    assert_close(results_of(fused), results_of(plain))
    assert fused.state.global_step == 2
    check_predictions(fused)
    return fused


def test_the_docs_have_these_recipes_and_no_other():
    assert list(RECIPES) == ["Trainer", "LoRA", "FSDP2", "trl"]
    assert (ROOT / "docs/use-our-losses/huggingface.md").read_text().count("trainer.train()") == len(RECIPES)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "mixtral"])
def test_trainer(kind, accumulation, settings):
    compare(RECIPES["Trainer"], lambda: model_of(kind), settings | {"gradient_accumulation_steps": accumulation})


def test_the_lora_recipe(settings):
    compare(RECIPES["LoRA"], lambda: model_of("llama"), settings)


@pytest.mark.parametrize("lora", LORAS)
def test_trainer_with_each_kind_of_lora(lora, settings):
    compare(RECIPES["Trainer"], lambda: with_lora(model_of("llama"), **LORAS[lora]), settings)


@pytest.mark.parametrize("lora", [None, "on the head"])
def test_trainer_under_ddp(lora, settings, two_ranks):
    def run():
        def make_model():
            return with_lora(model_of("llama"), **LORAS[lora]) if lora else model_of("llama")

        trainer = compare(RECIPES["Trainer"], make_model, settings | {"gradient_accumulation_steps": 2})
        assert trainer.accelerator.num_processes == 2

    pytest.importorskip("peft")
    two_ranks(run)


@contextlib.contextmanager
def fsdp_on_cpus():
    """Let accelerate shard on CPUs, as it does on GPUs. All else that it does is its own."""
    from accelerate.state import AcceleratorState, DistributedType

    start = AcceleratorState.__init__

    def start_with_fsdp(self, *arguments, fsdp_plugin=None, **keywords):
        start(self, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    try:
        with mock.patch.object(AcceleratorState, "__init__", start_with_fsdp), mock.patch.dict(os.environ):
            yield
    finally:
        AcceleratorState._reset_state()


@pytest.mark.parametrize(
    ("tied", "lora"), [(False, None), (True, None), (False, "off the head"), (False, "on the head")]
)
def test_trainer_under_fsdp2(tied, lora, settings, two_ranks):
    def run():
        def make_model():
            model = model_of("gemma2", tie_word_embeddings=tied)
            return with_lora(model, **LORAS[lora]) if lora else model

        with fsdp_on_cpus():
            trainer = compare(RECIPES["FSDP2"], make_model, settings | {"gradient_accumulation_steps": 2})
        assert isinstance(trainer.model.get_output_embeddings(), FSDPModule)

    pytest.importorskip("peft")
    two_ranks(run)


def test_an_evaluation_in_bf16_makes_logits_only_for_metrics(settings):
    import transformers

    arguments = transformers.TrainingArguments(**settings | {"bf16": True})
    right = transformers.Trainer(model_of("gemma2"), arguments).predict(ROWS).predictions
    trainer = transformers.Trainer(impls.fuse_head(model_of("gemma2")), arguments)
    with mock.patch.object(impls.huggingface.formula, "compute", side_effect=AssertionError):
        assert trainer.evaluate(ROWS)["eval_loss"] > 0
    trainer.compute_metrics = lambda given: {"is_same": float((given.predictions == right).all())}
    assert trainer.evaluate(ROWS)["eval_is_same"] == 1


@pytest.mark.parametrize("option", ["label_smoothing_factor", "compute_loss_func"])
def test_a_trainer_that_takes_the_labels_away_is_warned_of(option, settings):
    import transformers

    arguments = transformers.TrainingArguments(**settings, label_smoothing_factor=0.1 * (option != "compute_loss_func"))
    own_loss = (lambda outputs, labels, **_: outputs.logits.mean()) if option == "compute_loss_func" else None
    model = impls.fuse_head(model_of("llama"))
    with pytest.warns(UserWarning, match=f"fuse_head: .*{option}") as caught:
        transformers.Trainer(model, arguments, train_dataset=ROWS, compute_loss_func=own_loss).train()
    assert sum("fuse_head" in str(each.message) for each in caught) == 1


def with_options(way_in, model, **options):
    if way_in == "fuse_head":
        return impls.fuse_head(model, **options)
    model.loss_function = impls.CausalLMLoss(**options)
    return model


each_way_in = pytest.mark.parametrize("way_in", ["fuse_head", "CausalLMLoss"])


@each_way_in
def test_a_trainer_that_takes_the_labels_away_cannot_leave_an_option_out(way_in, settings):
    import transformers

    def trainer_with(compute_loss_func=None, **more):
        model = with_options(way_in, model_of("llama"), z_loss=0.1)
        arguments = transformers.TrainingArguments(**settings, **more)
        return transformers.Trainer(model, arguments, None, ROWS, ROWS, compute_loss_func=compute_loss_func)

    for run in (
        trainer_with(label_smoothing_factor=0.1).train,
        trainer_with(label_smoothing_factor=0.1).evaluate,
        trainer_with(lambda outputs, labels, **_: outputs.logits.mean()).train,
    ):
        with pytest.raises(RuntimeError, match=r"z_loss would be left out.*label_smoothing_factor"):
            run()


@each_way_in
def test_a_calls_token_weight_counts_and_cannot_be_left_out(way_in, settings):
    import transformers

    def loss(weight, **more):
        rows = [row | {"token_weight": torch.full((9,), weight)} for row in ROWS]
        arguments = transformers.TrainingArguments(**settings | {"max_steps": 1}, remove_unused_columns=False, **more)
        return (
            transformers.Trainer(with_options(way_in, model_of("llama")), arguments, None, rows).train().training_loss
        )

    assert loss(0.5) == pytest.approx(loss(1.0) / 2)
    with pytest.raises(RuntimeError, match="token_weight would be left out"):
        loss(0.5, label_smoothing_factor=0.1)


@pytest.mark.parametrize("option", [{"ignore_index": 7}, {"class_weight": torch.linspace(1, 2, 50)}], ids=min)
def test_trainers_count_is_refused_for_a_mean_that_counts_otherwise(option, settings):
    model = impls.fuse_head(model_of("llama"), **option)
    with pytest.raises(ValueError, match=f"wrong divisor with this {min(option)}"):
        trained(RECIPES["Trainer"], model, settings, LEFT_UNFUSED)


@each_way_in
def test_a_loss_over_ranks_is_not_scaled_again_by_trainer(way_in, settings, two_ranks):
    def run():
        def train(combine, counts):
            model = with_options(way_in, model_of("llama"), dp_group=torch.distributed.group.WORLD, combine=combine)
            model.accepts_loss_kwargs = counts
            return trained(RECIPES["Trainer"], model, settings, LEFT_UNFUSED)

        right = results_of(trained(RECIPES["Trainer"], model_of("llama"), settings, LEFT_UNFUSED))[:2]
        for combine, counts in (("sum", True), ("mean", False)):
            assert_close(results_of(train(combine, counts))[:2], right)
        for combine, counts in (("mean", True), ("same", True), ("sum", False), ("same", False)):
            with pytest.raises(ValueError, match=r"Trainer counts the tokens .* Leave out dp_group and combine"):
                train(combine, counts)

    two_ranks(run)


@pytest.fixture
def for_trl():
    """The rows and a tokenizer, as trl takes them."""
    datasets, tokenizers = pytest.importorskip("datasets"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(each): each for each in range(50)}, "0"))
    tokenizer = pytest.importorskip("transformers").PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", bos_token="1", eos_token="2"
    )
    rows = [{name: each.tolist() for name, each in row.items()} for row in ROWS]
    return {"dataset": datasets.Dataset.from_list(rows), "tokenizer": tokenizer}


def test_the_trl_recipe_gives_trls_own_updates(settings, for_trl):
    fused, plain = (
        trained(RECIPES["trl"], model_of("gemma2"), settings, each, **for_trl) for each in (impls, LEFT_UNFUSED)
    )
    assert_close(results_of(fused, for_trl["dataset"]), results_of(plain, for_trl["dataset"]))


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
def test_trls_own_loss_is_named_and_cannot_leave_an_option_out(name, settings, for_trl):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    pairs = datasets.Dataset.from_list([{"prompt": "3", "chosen": "4", "rejected": "5"}] * 4)
    arguments = {"train_dataset": for_trl["dataset"] if name == "SFT" else pairs}
    if name == "GRPO":
        settings |= {"num_generations": 2, "max_completion_length": 2}
        arguments["reward_funcs"] = lambda completions, **_: [0.0, 1.0]
    if name == "DPO":
        arguments["ref_model"] = model_of("llama")

    def train(model):
        config = getattr(trl, f"{name}Config")(**settings)
        getattr(trl, f"{name}Trainer")(model, args=config, processing_class=for_trl["tokenizer"], **arguments).train()

    with pytest.warns(UserWarning, match=f"fuse_head: nothing was fused.*{name}Trainer.*fuse_trainer"):
        train(impls.fuse_head(model_of("llama")))
    for way_in in ("fuse_head", "CausalLMLoss"):
        with pytest.raises(RuntimeError, match=f"z_loss would be left out.*{name}Trainer"):
            train(with_options(way_in, model_of("llama"), z_loss=0.1))


def test_a_fused_step_needs_under_a_third_of_the_memory(python):
    """The model's own loss holds three fp32 tensors of the logits' size at once, so a third of its peak is over one."""
    pytest.importorskip("transformers")
    before, after = map(int, python("-m", "tests.impls.peak_memory", "fused").stdout.split())
    assert (after - before) * 2**20 < peak_memory.TOKENS * peak_memory.CLASSES * 4


def test_a_merged_lora_model_is_fused_again_with_its_options():
    pytest.importorskip("peft")
    merged = impls.fuse_head(with_lora(model_of("llama"), target_modules=["q_proj"]), label_smoothing=0.1)
    merged, ids = impls.fuse_head(merged.merge_and_unload().requires_grad_()).train(), torch.arange(6)[None]
    fused = merged(ids, labels=ids)
    logits = impls.unfuse_head(merged)(ids).logits
    assert fused.logits is None
    assert_close(fused.loss, torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:], label_smoothing=0.1))
