"""The pinned environments of the real trainers, and the names that are checked in each."""

from conformance.adapters import BUILT_IN
from libraries.environments import Environment

CURRENT = Environment(
    "trainers",
    tuple(entry.name for entry in BUILT_IN if entry.layout == "trainer"),
    "deepspeed==0.19.8",
    "transformers==5.27.1 accelerate==1.16.0 trl==1.20.0 datasets==5.2.0 lightning==2.6.6 "
    "psutil py-cpuinfo pydantic hjson msgpack einops ninja",
    "--no-build-isolation",
)
# The last release in which Trainer averages the means of its micro-batches.
OLD_TRANSFORMERS = Environment(
    "transformers-4.45",
    ("hf-trainer",),
    "transformers==4.45.2 tokenizers==0.20.3 huggingface_hub==0.29.3 accelerate==1.0.1",
    "regex requests tqdm psutil",
)
ENVIRONMENTS = [CURRENT, OLD_TRANSFORMERS]
