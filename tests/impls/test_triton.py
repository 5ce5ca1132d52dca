"""The Triton kernels without a GPU: run by the interpreter, and compiled for GPUs that aren't here."""

import json
import os
import re

import pytest
import torch
import triton
from packaging.version import Version

import conformance
import impls
from impls._core.arguments import Keywords, checked
from impls.kernels import interface as at
from impls.kernels import tiles, triton_rows, triton_tokens
from tests.impls import rehearsal, sass
from tests.impls.candidate_cases import agree_on_random_candidates
from tests.impls.kernel_cases import (
    agree_on_random_rows,
    judges_as_the_host_does,
    propagates_as_torch_does,
    sends_the_checksums_of_torch_ops,
)
from tests.impls.pair_cases import (
    agree_on_random_pairs,
    count_a_probability_too_small_for_fp32,
    keep_a_nan_whose_upstream_gradient_is_0,
    keep_small_divergences,
    leave_out_many_classes,
    refuse_a_teacher_with_no_tail,
)
from tests.impls.sass import compile_for, spilled_bytes
from tests.impls.test_tiled_head import agree_on_random_heads

SUBSET = "w2- and (unit_scale or masked or every_option or width_129 or rising or transposed or padded or bad_target)"
# The tiles are sized for Triton 3.9. Older compilers must take them too, and may put a register or two on the stack.
SPILLS = 0 if Version(triton.__version__) >= Version("3.9") else 16


@pytest.mark.parametrize(
    ("name", "k"),
    [
        ("vocab", "w2-bf16-every_option"),
        pytest.param("vocab", SUBSET, marks=pytest.mark.slow, id="vocab"),
        pytest.param("sequence", "w2-fp32-every_option or empty_first", marks=pytest.mark.slow, id="sequence"),
        pytest.param(
            "mesh", "w2-fp32-every_option or soft_labels or classes_second", marks=pytest.mark.slow, id="mesh"
        ),
        pytest.param("linear", "w2-bf16-every_option or w2-bf16-predictions", marks=pytest.mark.slow, id="linear"),
        pytest.param("ppo", "w2-fp32 and (every_option or masked_shard or rising)", marks=pytest.mark.slow, id="ppo"),
    ],
)
def test_the_real_kernels_conform(name, k):
    report = conformance.check(f"impls-{name}-triton", level="quick", world_sizes=[2], k=k, device="cpu")
    assert report.ok, str(report)


def take_tanh_to_a_few_units():
    """Read from the statistics, which hold the target's capped logit."""
    x = torch.cat([torch.logspace(-20, 1.3, 500), -torch.linspace(0.01, 3, 500), torch.tensor([torch.inf, -1e38])])
    options = checked(x[:, None], 1, Keywords(softcap=1.0, backend="triton"))
    message = impls.kernels.summarize(x[:, None], None, torch.zeros(len(x), dtype=torch.long), options)
    got = message[at.HEADER :].view(len(x), -1)[:, at.TARGET]
    torch.testing.assert_close(got, x.double().tanh(), rtol=2**-22, atol=0)


def agree_and_round_to_nearest(shard):
    torch.manual_seed(0)
    logits, target = torch.randn(8, 300).bfloat16(), torch.randint(300, (8,))

    def gradient(x):
        loss = impls.vocab_parallel_cross_entropy(x.requires_grad_(), target, backend="triton")
        return torch.autograd.grad(loss.sum(), x)[0]

    assert torch.equal(gradient(logits.float()).bfloat16(), gradient(logits))
    agree_on_random_rows("triton", 20)
    agree_on_random_heads("triton", 8)
    agree_on_random_pairs("triton", 20)
    agree_on_random_pairs("triton", 20, softcap=3.0)
    keep_small_divergences("triton")
    count_a_probability_too_small_for_fp32("triton")
    leave_out_many_classes("triton")
    keep_a_nan_whose_upstream_gradient_is_0("triton")
    agree_on_random_candidates("triton", 20)
    refuse_a_teacher_with_no_tail("triton")
    sends_the_checksums_of_torch_ops("triton")
    take_tanh_to_a_few_units()
    propagates_as_torch_does("triton")
    judges_as_the_host_does("triton", 60)


@conformance.adapter(setup=agree_and_round_to_nearest, cpu_env={"TRITON_INTERPRET": "1"})
def after_random_rows(logits, target, shard):
    return impls.vocab_parallel_cross_entropy(logits, target, group=shard.group)


@pytest.mark.slow
def test_the_kernels_agree_with_torch_ops_and_round_bf16_to_nearest():
    """As an adapter's setup, since only on the suite's ranks does the interpreter round as a GPU does."""
    report = conformance.check(f"{__name__}:after_random_rows", world_sizes=1, k="fp32-unit_scale", device="cpu")
    assert report.ok, str(report)


def launches(dtype, width, step=1, tokens=4096, capability=90, **options):
    """The specialisations of a forward and a backward on such logits."""
    logits = torch.zeros(tokens, width * step, dtype=dtype)[:, ::step].requires_grad_()
    options = {"backend": "triton", "group": None} | options
    with rehearsal.as_if_on_a_gpu(), rehearsal.recording_launches(capability, computes=False) as seen:
        loss = impls.vocab_parallel_cross_entropy(logits, torch.zeros(tokens).long(), **options)
        loss.sum().backward()
    return seen


@pytest.mark.slow
def test_a_run_has_few_specialisations_and_all_compile_for_sm90_with_no_spills(monkeypatch, tmp_path):
    """The cases that differ in what a specialisation holds; or with XENT_HUGE=1, all of level standard."""
    monkeypatch.setenv("LAUNCHES_FOLDER", str(tmp_path))
    names = [f"{rehearsal.__name__}:{name}_recorded" for name in rehearsal.NAMES]
    families = "unit_scale or width_4097 or unaligned or vocab_32000_smoothing or soft_labels_options"
    families += " or candidates_top_p"
    scope = {} if os.environ.get("XENT_HUGE") else {"world_sizes": 1, "k": families}
    report = conformance.check(names, level="standard", device="cpu", **scope)
    assert report.ok, str(report)
    launched = {line for file in tmp_path.iterdir() for line in file.read_text().splitlines()}
    sparse = {each for each in launched if "triton_sparse" in each}  # for each dtype, one product and up to two sums
    sampled = {each for each in launched if "triton_candidates" in each}  # one to locate; to gather and to scatter
    assert 20 < len(launched - sparse - sampled) <= 120
    assert 4 <= len(sparse) <= 12
    assert 3 <= len(sampled) <= 12
    for specialisation in launched:
        assert spilled_bytes(compile_for(90, specialisation)) <= SPILLS, specialisation[:700]


def test_no_size_and_no_value_of_an_option_makes_a_specialisation(fake_group):
    group, _ = fake_group(4)
    first = launches(torch.float32, 8192, tokens=16, softcap=1.0, label_smoothing=0.2)
    others = {"temperature": torch.ones(1), "label_smoothing": 0.1, "class_weight": torch.ones(4 * 8195), "z_loss": 1}
    assert launches(torch.float32, 8195, tokens=1, group=group, ignore_index=2**40, **others) == first


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 100])
@pytest.mark.parametrize(
    ("dtype", "width", "every_option", "step"),
    [
        (torch.bfloat16, 32768, False, 1),
        (torch.float16, 50257, True, 1),
        (torch.float32, 300, True, 2),
        (torch.float64, 50257, True, 1),
    ],
)
def test_the_kernels_compile_for_other_gpus_with_no_spills(capability, dtype, width, every_option, step):
    options = {"label_smoothing": 0.1, "class_weight": torch.ones(width), "temperature": 0.7, "softcap": 30.0}
    for launch in launches(dtype, width, step, 48, capability, reduction="mean", **options if every_option else {}):
        assert spilled_bytes(compile_for(capability, launch)) <= SPILLS


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_capped_divergences_compile_with_no_spills(dtype):
    logits = torch.zeros(48, 50257, dtype=dtype, requires_grad=True)
    with rehearsal.as_if_on_a_gpu(), rehearsal.recording_launches(computes=False) as seen:
        options = {"divergence": "jsd", "softcap": 30.0, "backend": "triton"}
        impls.vocab_parallel_distillation(logits, logits.detach(), **options).sum().backward()
    for launch in set(seen):
        assert spilled_bytes(compile_for(90, launch)) <= SPILLS, launch[:700]


@pytest.mark.parametrize("warps", [4, 8, 16])
def test_no_tile_lets_a_kernel_take_more_registers_than_a_program_has(warps, monkeypatch):
    table = dict.fromkeys(tiles.table(torch.device("cpu")), tiles.Tile(16384, warps, 1))
    monkeypatch.setattr(tiles, "table", lambda device: table)
    logits = torch.zeros(2, 50257, dtype=torch.bfloat16, requires_grad=True)
    with rehearsal.as_if_on_a_gpu(), rehearsal.recording_launches() as seen:
        options = {"divergence": "jsd", "softcap": 30.0, "backend": "triton"}
        impls.vocab_parallel_distillation(logits, logits.detach(), **options).sum().backward()
    launched = [json.loads(launch)["options"] for launch in seen]
    assert warps in {options["num_warps"] for options in launched}
    assert all(options["maxnreg"] * 32 * options["num_warps"] <= 65536 for options in launched)


def test_a_kernel_is_compiled_again_when_a_constant_that_it_reads_changes(monkeypatch):
    kernels = [kernel for name, kernel in sass.KERNELS.items() if name.endswith("_kernel")]
    functions = [function for function in sass.KERNELS.values() if isinstance(function, triton.JITFunction)]
    read = {
        (function.fn.__globals__[module], name)
        for function in functions
        for module, name in re.findall(r"\b([a-z_]+)\.([A-Z][A-Z_]+)\b", function.src)
    }
    assert len(read) > 30
    for module, name in read:
        before = [kernel.cache_key for kernel in kernels]
        with monkeypatch.context() as patch:
            patch.setattr(module, name, 12345)
            patch.setattr(triton_tokens, "_constants", triton_tokens._constants.__wrapped__)
            assert not {kernel.cache_key for kernel in kernels} & set(before), name


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dtype"), [(80, torch.float16), (90, torch.bfloat16), (100, torch.float64)])
def test_the_products_with_candidates_compile_with_no_spills(capability, dtype):
    hidden, weight = (torch.zeros(count, 64, dtype=dtype, requires_grad=True) for count in (4, 9))
    options = {"candidates": torch.arange(3).expand(4, 3), "backend": "triton"}
    with rehearsal.as_if_on_a_gpu(), rehearsal.recording_launches(capability) as seen:
        impls.linear_log_probs(hidden, weight, torch.zeros(4).long(), **options).sum().backward()
    sparse = [launch for launch in seen if "triton_sparse" in launch]
    assert len(sparse) == 3
    for launch in sparse:
        assert spilled_bytes(compile_for(capability, launch)) <= SPILLS, launch[:700]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 32768), (torch.bfloat16, 50257), (torch.float32, 50257)])
def test_rows_move_in_16_byte_vectors_whatever_their_width(dtype, width):
    stats, *_, grad = launches(dtype, width, tokens=48)
    stats, grad = (compile_for(90, launch).asm["ptx"] for launch in (stats, grad))
    assert "ld.global.v4" in stats
    assert "ld.global.v4" in grad
    assert "st.global.v4" in grad


@pytest.mark.slow
@pytest.mark.parametrize("width", sass.WIDTHS)
@pytest.mark.parametrize("loss", sass.LOSSES)
def test_each_pass_over_the_logits_is_within_its_instruction_budget(loss, width):
    counts = sass.counts(loss, width)
    assert counts.keys() >= {"statistics", "gradient"}
    for kernel, count in counts.items():
        # The JSD's second pass takes a log and three series for each pair, and is bound by arithmetic.
        assert 5 < count.in_all <= (100 if kernel == "mixture" else sass.budget(loss, kernel)), kernel
        assert count.barriers == 0, kernel
        assert count.narrowest_load == 16, kernel


@pytest.mark.parametrize(("tokens", "parts"), [(1, 32), (64, 16), (4096, 1)])
def test_few_rows_are_split_across_programs(tokens, parts, monkeypatch):
    grids = []
    for kernel in (triton_rows.statistics_kernel, triton_tokens.join_kernel):
        monkeypatch.setattr(kernel, "run", lambda *arguments, grid, **keywords: grids.append(grid))
    logits = torch.empty(tokens, 131072, dtype=torch.bfloat16, device="meta")
    impls.kernels.summarize.body(logits, None, logits[:, 0].long(), checked(logits, None, Keywords(backend="triton")))
    assert grids[0] == (1 + tokens, parts)
