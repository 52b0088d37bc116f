"""Ferrule's cache groups as vLLM's layers, and vLLM's plan for them as Ferrule's layout.

vLLM draws every block from one pool of equal pages. So each group is declared as one layer with a
page of that common size, and small groups get longer blocks in order to fill it.
"""

import math
from typing import Any, NamedTuple

import torch
from vllm.v1 import kv_cache_interface
from vllm.v1.core import single_type_kv_cache_manager as managers

from ferrule._abi import Status
from ferrule._errors import Error

_PAGE_ALIGNMENT = 256
_MAX_BLOCK_SIZE = 65536


class Placement(NamedTuple):
    """Where vLLM put one of Ferrule's groups."""

    table: int  # the index among a request's lists of block ids
    arena: int
    block_size: int


def _layer_name(group: int) -> str:
    return f"model.layers.{group}.cache"


class CachePlan:
    def __init__(self, groups: list[dict[str, Any]], config: Any) -> None:
        self._groups = groups
        cache_config = config.cache_config
        wanted = cache_config.block_size
        sizes = [group["block_size"] if self._is_fixed(group) else wanted for group in groups]
        if cache_config.user_specified_block_size and set(sizes) - {wanted}:
            raise Error(
                f"--block-size {wanted} cannot be honoured: the plugin fixes it at "
                f"{next(size for size in sizes if size != wanted)}",
                Status.UNSUPPORTED,
            )
        used = [size * group["bytes_per_token"] for size, group in zip(sizes, groups, strict=True)]
        largest = max(used, default=0)
        # Without its hybrid manager, vLLM has one block size for all.
        longest = 0 if config.scheduler_config.disable_hybrid_kv_cache_manager else _MAX_BLOCK_SIZE
        for index, (size, group) in enumerate(zip(sizes, groups, strict=True)):
            if not self._is_fixed(group):
                sizes[index] *= max(min(largest // used[index], longest // size), 1)
        self._block_sizes = sizes
        unit = math.lcm(_PAGE_ALIGNMENT, *(2 * size for size in self._block_sizes))
        self._page_bytes = -(-largest // unit) * unit

    @staticmethod
    def _is_fixed(group: dict[str, Any]) -> bool:
        return "block_size" in group["overrides"]

    def bytes_for(self, sequences: int, tokens: int) -> int:
        """Enough for that many sequences of that length, and the null block."""
        blocks = sum(tokens // size + 2 for size in self._block_sizes)
        return (sequences * blocks + len(self._groups)) * self._page_bytes

    def _layers(self) -> list[tuple[str, int, dict[str, Any]]]:
        """Each layer's name, window and shape."""
        layers = []
        for index, (group, size) in enumerate(zip(self._groups, self._block_sizes, strict=True)):
            shape = {"block_size": size, "num_kv_heads": 1, "dtype": torch.uint8}
            shape["head_size"] = self._page_bytes // (2 * size)  # vLLM counts keys and values
            layers.append((_layer_name(index), group["window"], shape))
        return layers

    def specs(self) -> dict[str, Any]:
        return {
            name: kv_cache_interface.SlidingWindowSpec(**shape, sliding_window=window)
            if window
            else kv_cache_interface.FullAttentionSpec(**shape)
            for name, window, shape in self._layers()
        }

    def layer_configs(self) -> dict[str, Any]:
        """What later releases ask for in place of specs()."""
        spec = kv_cache_interface.AttentionSpec
        return {
            name: managers.SlidingWindowManager.layer_config(spec(**shape), sliding_window=window)
            if window
            else managers.FullAttentionManager.layer_config(spec(**shape))
            for name, window, shape in self._layers()
        }

    def placements(self, vllm_groups: list[Any]) -> list[Placement]:
        """Layers that vLLM merged share their block ids, so each needs its own arena."""
        by_name = {}
        for table, group in enumerate(vllm_groups):
            size = getattr(group, "block_size", None) or group.kv_cache_spec.block_size
            for arena, name in enumerate(group.layer_names):
                by_name[name] = Placement(table, arena, size)
        return [by_name[_layer_name(index)] for index in range(len(self._groups))]
