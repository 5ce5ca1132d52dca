"""torch's ``FullyShardedDataParallel``. Each rank has one stretch of each wrapped module's flattened parameters."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..names import joined, plain
from ..parts import Block, Part
from ..plan import Refusal


def read(modules: list[tuple[str, nn.Module]]) -> Iterator[tuple[nn.Parameter, list[str], list[Part]]]:
    paths = {module: path for path, module in reversed(modules)}
    for handle in filter(None, (_handle(module) for module in paths)):
        flat = handle.flat_param
        if any(flat._param_extensions):
            raise Refusal("the layout of FSDP1 around tensor parallelism is not understood")
        tied = [(shared.prim_module, shared.prim_param_name, shared) for shared in flat._shared_param_infos]
        for index, (info, shape, own) in enumerate(
            zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
        ):
            infos = [info, *(shared for *first, shared in tied if first == [info.module, info.param_name])]
            parameter = flat._params[index] if flat._params else flat
            span = range(own.intra_param_start_idx, own.intra_param_end_idx + 1) if own.in_shard else range(0)
            block = Block.all_of(shape, parameter.requires_grad)
            parts = block.parts(lambda flat=flat: flat._local_shard, own.offset_in_shard or 0, span)  # type: ignore[misc]
            yield parameter, [plain(joined(paths[one.module], one.param_name)) for one in infos], list(parts)


def reshard(module: nn.Module) -> None:
    """Drop the whole weights that the outermost module keeps after a forward with no backward."""
    handle = _handle(module)
    if handle and handle.uses_sharded_strategy and not handle.is_sharded(handle.flat_param):
        handle.reshard(free_unsharded_flat_param=True)
        handle.post_reshard()
        handle._prefetched = False


def _handle(module: nn.Module) -> Any:
    return vars(module).get("_handle") if "_fsdp_wrapped_module" in module._modules else None
