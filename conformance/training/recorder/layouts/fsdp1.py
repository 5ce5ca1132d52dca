"""torch's ``FullyShardedDataParallel``. Each rank has one stretch of each wrapped module's flattened parameters."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..names import joined, plain
from ..parts import Block, Part
from ..plan import Refusal


def read(modules: list[tuple[str, nn.Module]]) -> Iterator[tuple[nn.Parameter, list[str], list[Part]]]:
    paths = {module: path for path, module in reversed(modules)}
    of_wrappers = [handle.flat_param for handle in map(_handle, paths) if handle]
    registered = [module._parameters.get("_flat_param") for module in paths]  # a declared step's wrapper is not here
    for flat in dict.fromkeys(one for one in of_wrappers + registered if hasattr(one, "_shard_param_infos")):
        yield from _of_flat_parameter(flat, paths)


def _of_flat_parameter(flat: Any, paths: dict[nn.Module, str]) -> Iterator[tuple[nn.Parameter, list[str], list[Part]]]:
    if any(flat._param_extensions):
        raise Refusal("the layout of FSDP1 around tensor parallelism is not understood")
    for index, (info, own) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        place = info.module, info.param_name
        tied = [one for one in flat._shared_param_infos if (one.prim_module, one.prim_param_name) == place]
        names = [plain(joined(paths[one.module], one.param_name)) for one in (info, *tied)]
        parameter = flat._params[index] if flat._params else flat
        span = range(own.intra_param_start_idx, own.intra_param_end_idx + 1) if own.in_shard else range(0)
        block = Block.all_of(flat._shapes[index], parameter.requires_grad)
        # From its first forward on, the flat parameter is sometimes the gathered one.
        parts = block.parts(lambda: getattr(flat, "_local_shard", flat), own.offset_in_shard or 0, span)
        yield parameter, names, list(parts)


def reshard(module: nn.Module) -> None:
    """Drop the whole weights that FSDP1 may keep after a forward with no backward."""
    handle = _handle(module)
    if handle and hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard():
        handle.reshard(free_unsharded_flat_param=True)
        handle.post_reshard()
        handle._prefetched = False


def _handle(module: nn.Module) -> Any:
    return vars(module).get("_handle") if "_fsdp_wrapped_module" in module._modules else None
