"""Ferrule's cache groups as vLLM's layers, and vLLM's plan for them as Ferrule's layout.

vLLM draws every block from one pool of equal pages. So each group is declared as one layer with a
page of that common size, and small groups get longer blocks in order to fill it. vLLM needs to
know only how long a page is kept, so a latent group is declared as plain attention.
"""

import math
from typing import Any, NamedTuple

import torch
from vllm.v1 import kv_cache_interface
from vllm.v1.core import single_type_kv_cache_manager as managers

from ferrule._abi import Status
from ferrule._errors import Error
from ferrule._steps import PAGE_ALIGNMENT
from ferrule.vllm import state_pages

_MAX_BLOCK_SIZE = 65536


class Placement(NamedTuple):
    """Where vLLM put one of Ferrule's groups."""

    table: int  # the index among a request's lists of block ids
    arena: int
    block_size: int


def _layer_name(group: int) -> str:
    return f"model.layers.{group}.cache"


def _is_fixed(group: dict[str, Any]) -> bool:
    return "block_size" in group["overrides"]


class CachePlan:
    def __init__(self, groups: list[dict[str, Any]], config: Any) -> None:
        cache_config = config.cache_config
        self._states = [group for group in groups if group["state_bytes"]]
        self._attention = groups[len(self._states) :]
        self._caches_prefixes: bool = cache_config.enable_prefix_caching
        self._cache_mode = getattr(cache_config, "mamba_cache_mode", None)
        self._drafts = state_pages.draft_count(config)

        named = cache_config.block_size if cache_config.user_specified_block_size else None
        for group in filter(_is_fixed, groups):
            if named not in (None, group["block_size"]):
                raise Error(
                    f"--block-size {named} cannot be honoured: the plugin fixes it at "
                    f"{group['block_size']}",
                    Status.UNSUPPORTED,
                )
        wanted = state_pages.block_size(groups, config) if self._states else cache_config.block_size
        self._state_block_size = (
            wanted if self._caches_prefixes else config.model_config.max_model_len
        )
        self._block_sizes = self._attention_block_sizes(wanted, config)
        largest = max(self._used_bytes(self._block_sizes), default=0)
        unit = math.lcm(PAGE_ALIGNMENT, *(2 * size for size in self._block_sizes))
        self._page_bytes = -(-largest // unit) * unit

    def _used_bytes(self, block_sizes: list[int]) -> list[int]:
        """Of a page, by each group."""
        pairs = zip(block_sizes, self._attention, strict=True)
        states = [group["state_bytes"] for group in self._states]
        return states + [size * group["bytes_per_token"] for size, group in pairs]

    def _attention_block_sizes(self, wanted: int, config: Any) -> list[int]:
        sizes = [group["block_size"] if _is_fixed(group) else wanted for group in self._attention]
        # Without its hybrid manager, vLLM has one block size for all. And where it caches states,
        # older releases take the shortest block for the distance between them.
        if config.scheduler_config.disable_hybrid_kv_cache_manager or (
            self._states and self._caches_prefixes
        ):
            return sizes
        largest = max(self._used_bytes(sizes), default=0)
        for index, (size, group) in enumerate(zip(sizes, self._attention, strict=True)):
            if not _is_fixed(group):
                fitting = largest // (size * group["bytes_per_token"])
                sizes[index] *= max(min(fitting, _MAX_BLOCK_SIZE // size), 1)
        return sizes

    def summary(self) -> str:
        """How full the pages are, for the log."""
        shares = [used / self._page_bytes for used in self._used_bytes(self._block_sizes)]
        count = len(self._states)
        parts = (
            [f"a state takes {count}, filled to {sum(shares[:count]) / count:.0%}"] if count else []
        )
        for size, share in zip(self._block_sizes, shares[count:], strict=True):
            parts.append(f"a block of {size} tokens fills one to {share:.0%}")
        return "; ".join([f"pages of {self._page_bytes} bytes", *parts])

    def bytes_for(self, sequences: int, tokens: int) -> int:
        """Enough for that many sequences of that length, and the null block."""
        # Beside the running state: the one that it has just left, and one for later hits.
        states = 1 + self._drafts + 2 * self._caches_prefixes
        blocks = sum(tokens // size + 2 for size in self._block_sizes) + states * len(self._states)
        return (sequences * blocks + len(self._states) + len(self._attention)) * self._page_bytes

    def _state_shape(self) -> dict[str, Any]:
        shape = {"shapes": ((self._page_bytes,),), "dtypes": (torch.uint8,)}
        return shape | {"block_size": self._state_block_size}

    def _attention_shapes(self) -> list[tuple[int, dict[str, Any]]]:
        """Each group's window and shape."""
        shapes = []
        for group, size in zip(self._attention, self._block_sizes, strict=True):
            shape = {"block_size": size, "num_kv_heads": 1, "dtype": torch.uint8}
            shape["head_size"] = self._page_bytes // (2 * size)  # vLLM counts keys and values
            shapes.append((group["window"], shape))
        return shapes

    def specs(self) -> dict[str, Any]:
        states = [
            kv_cache_interface.MambaSpec(
                **self._state_shape(),
                mamba_cache_mode=self._cache_mode,
                num_speculative_blocks=self._drafts,
            )
            for _ in self._states
        ]
        attention = [
            kv_cache_interface.SlidingWindowSpec(**shape, sliding_window=window)
            if window
            else kv_cache_interface.FullAttentionSpec(**shape)
            for window, shape in self._attention_shapes()
        ]
        return {_layer_name(index): each for index, each in enumerate(states + attention)}

    def layer_configs(self) -> dict[str, Any]:
        """What later releases ask for in place of specs()."""
        states = [
            managers.MambaManager.layer_config(
                kv_cache_interface.MambaSpec(**self._state_shape()),
                enable_prefix_caching=self._caches_prefixes,
                num_speculative_blocks=self._drafts,
            )
            for _ in self._states
        ]
        spec = kv_cache_interface.AttentionSpec
        attention = [
            managers.SlidingWindowManager.layer_config(spec(**shape), sliding_window=window)
            if window
            else managers.FullAttentionManager.layer_config(spec(**shape))
            for window, shape in self._attention_shapes()
        ]
        return {_layer_name(index): each for index, each in enumerate(states + attention)}

    def placements(self, vllm_groups: list[Any]) -> list[Placement]:
        """Layers that vLLM merged share their block ids, so each needs its own arena."""
        by_name = {}
        for table, group in enumerate(vllm_groups):
            size = getattr(group, "block_size", None) or group.kv_cache_spec.block_size
            for arena, name in enumerate(group.layer_names):
                by_name[name] = Placement(table, arena, size)
        return [by_name[_layer_name(index)] for index in range(len(by_name))]
