"""The size of the cache. SGLang's pool holds no bytes, and its page numbers are block ids."""

import logging

from ferrule._abi import Status
from ferrule._errors import Error
from ferrule._steps import PAGE_ALIGNMENT, StepModel

_logger = logging.getLogger(__name__)


def allocate(model: StepModel, page_size: int, wanted: int | None, sequences: int) -> int:
    """Returns how many tokens SGLang may place. Like Ferrule, it never uses page 0."""
    described = model.describe()
    groups = described["cache_groups"]
    page_bytes = sum(
        -(-page_size * group["bytes_per_token"] // PAGE_ALIGNMENT) * PAGE_ALIGNMENT
        for group in groups
    )
    pages = model.cache_budget() // page_bytes - 1
    if pages < 1:
        raise Error(
            "the weights leave no memory for a cache: raise --mem-fraction-static",
            Status.OUT_OF_MEMORY,
        )
    if wanted is not None:
        if wanted < page_size:
            raise Error(f"--max-total-tokens {wanted} is less than a page of {page_size} tokens")
        if wanted // page_size > pages:
            _logger.warning("--max-total-tokens is %d, but only %d fit", wanted, pages * page_size)
        pages = min(pages, wanted // page_size)
    elif "memory_fraction" not in described["limits"]:
        pages = min(pages, sequences * (described["max_context"] // page_size + 1))
    model.allocate_cache(pages + 1, range(len(groups)), [page_size] * len(groups))
    return int(pages * page_size)
