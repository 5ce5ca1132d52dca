"""Counting the instructions that a Triton kernel runs for each element, in its sm90 machine code.

``python -m tests.impls.sass`` prints the counts. They need no GPU, and are the same on any machine.
"""

import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import triton

import impls
from impls._core import linear_schedule, products
from impls.kernels import (
    triton_candidates,
    triton_pair_kernels,
    triton_rows,
    triton_sparse,
    triton_tokens,
    triton_top_k_kernels,
)
from tests.impls import rehearsal

WIDTHS = (128256, 50257)
TILE = 5376  # a fused head's, at the first of those
KERNELS = vars(triton_rows) | vars(triton_tokens) | vars(triton_pair_kernels) | vars(triton_top_k_kernels)
KERNELS |= vars(triton_sparse) | vars(triton_candidates)


def _cross_entropy(**options):
    return lambda x: impls.vocab_parallel_cross_entropy(x, x[:, 0].long(), group=None, backend="triton", **options)


def _entropy(x):
    return sum(impls.vocab_parallel_log_probs(x, x[:, 0].long(), group=None, return_entropy=True, backend="triton"))


def _divergence(name):
    return lambda x: impls.vocab_parallel_distillation(x, x.detach(), group=None, divergence=name, backend="triton")


def _fused(**options):
    """Its kernels take one tile of the classes: fp32 logits and their packing forward, and the codes backward."""

    def call(x):
        hidden, weight = x[:, :64], torch.empty(x.shape[1], 64, dtype=x.dtype)
        with mock.patch.object(linear_schedule, "tile_width", return_value=TILE), mock.patch.object(products, "write"):
            return sum(impls.linear_log_probs(hidden, weight, x[:, 0].long(), backend="triton", **options)[:2])

    return call


# Each loss, and the budgets of its statistics and its gradient. An H100 issues 11 instructions in the time in which it
# moves a byte, so a kernel that reads 2 bytes for each element has 22. With a soft cap, the aim is 32.
LOSSES = {
    "plain": (_cross_entropy(), 22, 45),
    "entropy": (_entropy, 22, 45),
    "soft cap": (_cross_entropy(softcap=30.0), 32, 45),
    "smoothing": (_cross_entropy(label_smoothing=0.1), 22, 45),
    "predictions": (lambda x: _cross_entropy(return_predictions=True)(x)[0], 22, 45),
    "fused": (_fused(), 66, 45),
    "fused, all": (_fused(return_entropy=True, return_predictions=True), 66, 45),
    "forward KL": (_divergence("forward_kl"), 45, 67),
    "reverse KL": (_divergence("reverse_kl"), 45, 67),
    "JSD": (_divergence("jsd"), 45, 67),
}


def budget(name, kernel):
    _, reading, writing = LOSSES[name]
    return writing if kernel == "gradient" else reading


class Count(NamedTuple):
    in_loop: float  # instructions for each element of a step
    in_all: float  # all of a program's, with its start, its end and a last step that is part empty, for each element
    barriers: int  # in a step
    narrowest_load: int  # in bytes, of a step's


def compile_for(capability, specialisation):
    kernel = KERNELS[rehearsal.kernel_name(specialisation)]
    with rehearsal.compiling_for(capability):
        compiled = kernel.preload(specialisation)
    kernel.device_caches.clear()  # or a later launch would try to load it
    return compiled


def _dump(compiled, flag):
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, flag, cubin]
        path = {"PATH": str(Path(triton.knobs.nvidia.nvdisasm.path).parent)}
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60, env=path).stdout


def spilled_bytes(compiled):
    return int(re.search(r"STACK:(\d+)", _dump(compiled, "-res-usage"))[1])


def count(specialisation, width):
    """Take the longest way through the kernel that passes its loop over the row, with the loop run for a whole row."""
    compiled = compile_for(90, specialisation)
    code = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?) ?;", _dump(compiled, "-sass"))
    jumps = {at: int(line.split()[-1], 16) // 16 for at, line in enumerate(code) if re.search(r"\bBRA\b", line)}
    loops = [(start, end) for end, start in jumps.items() if start < end]
    start, end = max(loops, key=lambda loop: sum("MUFU.EX2" in line for line in code[loop[0] : loop[1]]))
    step = code[start : end + 1]
    packing = [last + 1 - first for first, last in loops if any("MUFU.SQRT" in line for line in code[first:last])]

    def longest(first, is_last):
        reached, found = {first: 1}, 0
        for at in range(first, len(code)):
            if at not in reached:
                continue
            if is_last(at):
                found = max(found, reached[at])
            falls_through = not re.match(r"(BRA 0x|EXIT|RET)", code[at])
            for following in [at + 1] * falls_through + [jumps.get(at, 0)]:
                reached[following] = max(reached.get(following, 0), reached[at] + 1)
        return found

    outside = longest(0, lambda at: at == start) + longest(end + 1, lambda at: "EXIT" in code[at])
    details = json.loads(specialisation)
    names = KERNELS[rehearsal.kernel_name(specialisation)].arg_names
    constants = {
        names[key[0]]: value for key, value in zip(details["constant_keys"], details["constant_vals"], strict=True)
    }
    block, threads = constants["BLOCK"], 32 * compiled.metadata.num_warps
    outside += sum(packing) * (triton.cdiv(width, block) - 1)  # the longest way has passed that loop once
    loads = [line for line in step if re.search(r"\bLDG", line)]
    return Count(
        len(step) * threads / block,
        (outside + len(step) * triton.cdiv(width, block)) * threads / width,
        sum(bool(re.search(r"\b(BAR|SHFL)\b", line)) for line in step),
        min(
            16 if ".128" in line else 8 if ".64" in line else 2 if "16" in line.split(" R")[0] else 4 for line in loads
        ),
    )


def counts(name, width):
    """Return the counts of each of a loss's passes over many bf16 rows of this width."""
    logits = torch.empty(1024, width, dtype=torch.bfloat16, requires_grad=True)
    with rehearsal.as_if_on_a_gpu(), rehearsal.recording_launches(computes=False) as launches:
        torch.autograd.grad(LOSSES[name][0](logits).sum(), logits)
    passes = ((re.search("statistics|mixture|gradient", rehearsal.kernel_name(each)), each) for each in launches)
    kernels = {found[0]: each for found, each in passes if found}
    return {kernel: count(each, TILE if name.startswith("fused") else width) for kernel, each in kernels.items()}


if __name__ == "__main__":
    print(f"Triton {triton.__version__}: instructions for each element in the loop; in all at each of {WIDTHS} classes")
    for name in LOSSES:
        by_width = [counts(name, width) for width in WIDTHS]
        for kernel, first in by_width[0].items():
            totals = ", ".join(f"{each[kernel].in_all:.1f}" for each in by_width)
            print(f"{name:12}{kernel:11}{first.in_loop:5.1f}; {totals} of {budget(name, kernel)}")
