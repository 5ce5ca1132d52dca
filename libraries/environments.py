"""A pinned virtual environment for each library. Their pins clash, but all share one torch."""

import subprocess
import sys
import tomllib
import venv
from dataclasses import dataclass, field
from os import environ, pathsep
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TORCH = "torch==2.13.0"
MEGATRON = "megatron-core==0.19.2"
LIGER = "liger-kernel==0.8.5"
ANY_PYTHON = "--ignore-requires-python"
# Triton's interpreter is slow, so the libraries that need it run a selection of the cases.
FEW_CASES = (
    "unit_scale or masked_shard or stepped_targets or smoothing or softcap_far_down or ignored_all or bad_target "
    "or reuse or sum_with_options or evaluation or quick or (accumulation and not long)"
)


@dataclass(frozen=True)
class Environment:
    name: str
    adapters: tuple[str, ...]
    bare: str = ""  # installed without dependencies, which would bring CUDA builds and other torches
    needs: str = ""
    flags: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    select: str = ""  # as -k
    torch: str = TORCH  # another is installed over the shared one


BASE = Environment("base", ("loss_parallel",))
ENVIRONMENTS = [
    BASE,
    Environment(
        "megatron",
        ("megatron", "megatron-fused", "megatron-top-k", "megatron-top-k-tail", "megatron-roll", "megatron-mtp"),
        MEGATRON,
        flags=ANY_PYTHON,
    ),
    Environment(
        "deepspeed",
        ("deepspeed-sequence", "deepspeed-vocab"),
        "deepspeed==0.19.8",
        "psutil py-cpuinfo pydantic hjson msgpack tqdm einops ninja",
        "--no-build-isolation",
    ),
    Environment("optimum", ("optimum",), "optimum==2.3.0"),
    Environment(
        "verl",
        ("verl", "verl-entropy", "verl-token-mean", "verl-sequence-mean"),
        f"verl==0.9.1 {MEGATRON}",
        "ray tensordict==0.10.0 omegaconf codetiming transformers==4.51.3",
        ANY_PYTHON,
    ),
    Environment("torchtitan", ("torchtitan",), "torchtitan==0.3.0 spmd_types==0.2.3", "tyro"),
    Environment("fairscale", ("fairscale",), "fairscale==0.4.13"),
    Environment(
        "colossalai",
        ("colossalai",),
        "colossalai==0.5.0 peft==0.13.2 accelerate galore_torch bitsandbytes",
        "psutil einops transformers==4.51.3",
    ),
    Environment("nanotron", ("nanotron",), "nanotron==0.4"),
    Environment("liger", ("liger", "liger-linear", "liger-linear-jsd"), LIGER, select=FEW_CASES),
    Environment("liger-fallback", ("liger-linear-tp",), LIGER),  # which has no Triton kernel, and so runs every case
    Environment(
        "flash-attn",
        ("flash-attn",),
        "flash-attn==2.8.3.post2",
        flags="--no-build-isolation",
        variables={"FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE", "FLASH_ATTENTION_FORCE_BUILD": "TRUE"},
        select=FEW_CASES,
    ),
    Environment("transformer-engine", ("transformer-engine",), "transformer-engine==2.21.0", select=FEW_CASES),
    Environment(
        "cut-cross-entropy",
        ("cut-cross-entropy", "cut-cross-entropy-exact"),
        "cut-cross-entropy==25.1.1",
        select=FEW_CASES,
    ),
    Environment(
        "modelopt",
        ("modelopt", "modelopt-reverse", "modelopt-top-k"),
        f"nvidia-modelopt==0.47.0 {MEGATRON}",
        "pyyaml",
        ANY_PYTHON,
    ),
    Environment("automodel", ("automodel",), "nemo-automodel==0.7.0"),
    Environment("swift", ("swift", "swift-kl"), f"ms-swift==4.6.0 {MEGATRON}", flags=ANY_PYTHON),
    Environment(
        "skyrl",
        (
            "skyrl",
            "skyrl-packed",
            "skyrl-entropy",
            "skyrl-soft",
            "skyrl-soft-top-k",
            "skyrl-support",
            "skyrl-support-linear",
        ),
        f"skyrl==0.4.0 {MEGATRON}",
        "jaxtyping loguru",
        ANY_PYTHON,
    ),
    Environment("areal", ("areal",), "areal==1.0.4"),
    Environment("transformers", ("transformers",), needs="transformers==5.27.1"),
    Environment("openrlhf", ("openrlhf-token-mean", "openrlhf-sequence-mean", "openrlhf-lm"), "openrlhf==0.11.2"),
    Environment("veomni", ("veomni",), "veomni==0.1.12", flags=ANY_PYTHON),
    Environment("rlinf", ("rlinf", "rlinf-loss"), f"rlinf==0.3.0 {MEGATRON}", flags=ANY_PYTHON),
    Environment(
        "trl",
        (
            "trl-selective",
            "trl-jsd",
            "trl-chunked",
            "trl-chunked-support",
            "trl-chunked-kl",
            "trl-chunked-reverse",
            "trl-chunked-jsd",
        ),
        "trl==1.20.0",
        "transformers==5.27.1 accelerate==1.16.0 datasets==5.2.0",
    ),
    Environment("fla", ("fla", "fla-linear"), "fla-core==0.6.0", "einops", select=FEW_CASES),
    Environment("unsloth", ("unsloth",), "unsloth-zoo==2026.12.13"),
]

# For benchmarks, which need their peers in one process: the losses that run at their own speed on a CPU.
_TIMED_NAMES = ("megatron", "deepspeed", "optimum", "verl", "torchtitan", "fairscale", "colossalai", "nanotron")
_TIMED_NAMES += ("modelopt", "automodel", "swift", "skyrl", "areal")
_TIMED = [environment for environment in ENVIRONMENTS if environment.name in _TIMED_NAMES]
PEERS = Environment(
    "peers",
    (),
    " ".join(environment.bare for environment in _TIMED),
    " ".join(environment.needs for environment in _TIMED),
    "--ignore-requires-python --no-build-isolation",
)


def build(environment: Environment, home: Path) -> Path:
    """The environment's Python, after making the environment unless it is there with these pins."""
    folder = home / environment.name
    python, stamp = folder / "bin" / "python", folder / "pins"
    pins = repr((environment.torch, environment.bare, environment.needs))
    if environment is BASE:
        pins += repr((str(ROOT), tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]))
    base = None if environment is BASE else build(BASE, home)
    if stamp.exists() and stamp.read_text() == pins:
        return python
    print(f"building the {environment.name} environment", file=sys.stderr, flush=True)
    venv.create(folder, clear=True, with_pip=base is None, symlinks=True)

    def install(*words: str) -> None:
        command = [
            str(python),
            "-m",
            "pip",
            "install",
            "--quiet",
            "--disable-pip-version-check",
            "--no-compile",
            *words,
        ]
        subprocess.run(command, check=True, env={**environ, **environment.variables})

    if base is None:
        install(TORCH, "triton==3.9.0", "wheel")
        install("--editable", str(ROOT))
    else:
        shared = _site_packages(base.parent.parent)
        (_site_packages(folder) / "base.pth").write_text(f"import site; site.addsitedir({str(shared)!r})\n")
        if environment.needs:
            install(environment.torch, *environment.needs.split())
        if environment.bare:
            install("--no-deps", *environment.flags.split(), *environment.bare.split())
    stamp.write_text(pins)
    return python


def activated(python: Path) -> dict[str, str]:
    """The variables under which a library finds the tools that it builds with, and a place for what it builds."""
    built = str(python.parent.parent / "extensions")
    return {**environ, "PATH": f"{python.parent}{pathsep}{environ['PATH']}", "TORCH_EXTENSIONS_DIR": built}


def _site_packages(folder: Path) -> Path:
    return next(folder.glob("lib/python*/site-packages"))
