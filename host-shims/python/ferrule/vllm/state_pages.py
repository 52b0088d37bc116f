"""Sizing vLLM's equal pages for a model with recurrent state.

A whole state can outweigh 8,000 tokens of keys and values. So its layers are split into groups,
and a block of attention is made as long as fills the page of one group. Fewer groups are less work
for vLLM's scheduler, and shorter blocks give longer prefix hits.
"""

import math
from typing import Any

from ferrule._abi import Status
from ferrule._errors import Error

Groups = list[dict[str, Any]]

_BLOCK_MULTIPLE = 16
_LONGEST_CHOSEN = 1024  # unless a single layer's state needs more
_BLOCK_WITHOUT_ATTENTION = 256
_MOST_PADDING = 1.05  # for a last group that has fewer layers


def draft_count(config: Any) -> int:
    drafter = config.speculative_config
    return int(drafter.num_speculative_tokens) if drafter else 0


def _step_limit(config: Any) -> float:
    """A state is cached only where a step ends, so a step must have room for a block."""
    if not config.cache_config.enable_prefix_caching:
        return math.inf
    scheduler = config.scheduler_config
    names = "max_num_batched_tokens max_num_scheduled_tokens long_prefill_token_threshold"
    return min(int(limit) for name in names.split() if (limit := getattr(scheduler, name, None)))


def _refuse(what: str) -> Error:
    return Error(f"with recurrent state, {what}", Status.UNSUPPORTED)


def _pinned_size(groups: Groups, config: Any) -> int | None:
    cache = config.cache_config
    if not cache.enable_prefix_caching:
        return None
    fixed = {group["block_size"] for group in groups if "block_size" in group["overrides"]}
    named = cache.mamba_block_size
    if len(sizes := fixed | {named} - {None}) > 1:
        raise _refuse(
            f"prefix caching needs one block size, but the plugin fixes {sorted(fixed)}"
            + (f" and --mamba-block-size is {named}" if named else "")
        )
    if named and cache.user_specified_block_size and named % cache.block_size:
        raise _refuse(f"--mamba-block-size {named} must be a multiple of --block-size")
    return sizes.pop() if sizes else None


def _size_to_fill(state_bytes: float, groups: Groups, config: Any) -> int:
    if pinned := _pinned_size(groups, config):
        return pinned
    cache, limit = config.cache_config, _step_limit(config)
    is_named = cache.user_specified_block_size
    unit: int = cache.block_size if is_named else int(min(_BLOCK_MULTIPLE, limit))
    if token_bytes := max(group["bytes_per_token"] for group in groups):
        wanted = state_bytes / token_bytes
    else:
        wanted = unit if is_named else min(_BLOCK_WITHOUT_ATTENTION, limit / 2)
    units = math.ceil(max(wanted, draft_count(config) + 1) / unit)
    return unit * max(int(min(units, limit / unit)), 1)


def layers_per_group(groups: Groups, config: Any) -> int:
    """The option state_group_layers, from the groups that the model has without it."""
    layers: int = sum(group["layers"] for group in groups if group["state_bytes"])
    layer_bytes = sum(group["state_bytes"] for group in groups) / layers
    token_bytes = max(group["bytes_per_token"] for group in groups)
    if not token_bytes:
        return layers
    is_free = not (_pinned_size(groups, config) or config.cache_config.user_specified_block_size)
    # Half a step, so that a prompt need not wait for one that has no decodes.
    longest = min(_LONGEST_CHOSEN, _step_limit(config) / 2)
    tokens = longest if is_free else _size_to_fill(layer_bytes, groups, config)
    most = min(max(int(tokens * token_bytes / layer_bytes), 1), layers)
    if not is_free:
        return most
    counts = range(1, most + 1)
    return max(n for n in counts if n * math.ceil(layers / n) <= _MOST_PADDING * layers)


def block_size(groups: Groups, config: Any) -> int:
    """That of the attention group with the most bytes a token, and with prefix caching of all."""
    size = _size_to_fill(max(group["state_bytes"] for group in groups), groups, config)
    if size > (limit := _step_limit(config)):
        raise _refuse(
            f"prefix caching needs a step to hold a block of {size} tokens, but "
            f"--max-num-batched-tokens or --long-prefill-token-threshold allows {limit}"
        )
    if size <= draft_count(config):
        raise _refuse(f"a block of {size} tokens must be longer than num_speculative_tokens")
    return size
