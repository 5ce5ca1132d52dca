import ast
import os
import sys
import tempfile

import torch
import torch._dynamo  # every optimizer imports it, and so the ranks need not
import torch.distributed as dist

from tests.corpus.runs import classes, correct, faulty, flat, images, unruly

name, *options = sys.argv[1:]
script = (vars(classes) | vars(correct) | vars(faulty) | vars(flat) | vars(images) | vars(unruly))[name]()
for key, _, value in (option.partition("=") for option in options):
    setattr(script, key, ast.literal_eval(value) if value[0] in "0123456789TF" else value)
if script.ranks == 1 and not script.has_group:
    script.train()
    sys.exit()


def on_rank(rank, meeting):
    script.rank = rank
    backend = "nccl" if script.device == "cuda" and script.ranks <= torch.cuda.device_count() else "gloo"
    if script.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(backend, f"file://{meeting}/file", rank=rank, world_size=script.ranks)
    script.train()
    dist.barrier()


with tempfile.TemporaryDirectory(dir=os.environ.get("XENT_RUN_DIR")) as folder:
    torch.multiprocessing.start_processes(on_rank, (folder,), script.ranks, start_method="fork")
