"""The pinned environment of each framework whose own program is checked."""

from dataclasses import replace

from libraries.environments import ANY_PYTHON, MEGATRON, Environment


def _of(name: str, needs: str, bare: str = "", flags: str = "") -> Environment:
    return Environment(name, (name,), bare, needs, flags)


def _deepspeed(version: str, select: str = "") -> Environment:
    needs = "psutil py-cpuinfo pydantic hjson msgpack tqdm einops ninja"
    environment = _of("deepspeed-train", needs, f"deepspeed=={version}", "--no-build-isolation")
    return replace(environment, name=f"deepspeed-{version}", select=select)


_TORCHTITAN = "torchdata torch_checkpointing datasets==4.7.0 tokenizers==0.23.3 tyro tensorboard einops pillow"
CURRENT = [
    replace(
        _of("torchtitan-train", f"{_TORCHTITAN} spmd_types==0.2.3", "torchtitan==0.3.0"),
        name="torchtitan-2.14",
        torch="torch==2.14.1",
    ),
    _of("megatron-train", "einops tensorboard omegaconf pybind11 tqdm requests psutil click", MEGATRON, ANY_PYTHON),
    _deepspeed("0.19.8"),
    _of("olmo-core-train", "ai2-olmo-core==3.0.0"),
    _of("litgpt-train", "litgpt==0.5.13 lightning==2.6.6 tokenizers==0.23.3 requests"),
    _of(
        "llamafactory-train",
        "transformers==5.6.0 accelerate==1.11.0 datasets==4.0.0 peft==0.18.1 trl==0.24.0 torchdata==0.11.0 "
        "tyro==0.8.14 av==16.0.0 einops fire matplotlib omegaconf protobuf pydantic scipy sentencepiece tiktoken",
        "llamafactory==0.9.5 torchaudio==2.11.1",  # without torchvision, which does not import on a torch for CPUs
    ),
    _of("swift-train", "ms-swift==4.6.0 transformers==5.19.0 accelerate==1.16.0 datasets==4.8.4 peft==0.20.0"),
    _of(
        "verl-train",
        "verl==0.9.1 transformers==5.10.4 accelerate==1.16.0 tensordict==0.10.0 peft==0.22.0 "
        "cachetools einops fastapi uvicorn",
    ),
    _of(
        "axolotl-train",
        "transformers==5.20.1 tokenizers==0.23.3 accelerate==1.15.0 datasets==5.0.1 peft==0.21.2 trl==1.14.1 "
        "pydantic==2.13.5 posthog==6.7.11 mistral-common==1.12.0 addict colorama einops fastcore fire numba "
        "nvidia-ml-py python-dotenv requests wandb zstandard",
        "axolotl==0.21.0 axolotl-contribs-lgpl==0.0.7 axolotl-contribs-mit==0.0.6 bitsandbytes==0.50.2 "
        "evaluate==0.4.1 torchao==0.18.0",
        ANY_PYTHON,
    ),
]
# The last release in which ZeRO-2 loses gradients, and the one with the fix.
_STAGES = "w2-fp32 and not muon and not zero0"
OLD_DEEPSPEED = _deepspeed("0.18.2", _STAGES)
ENVIRONMENTS = [*CURRENT, OLD_DEEPSPEED, _deepspeed("0.18.3", _STAGES)]
