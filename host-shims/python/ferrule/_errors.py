"""The one exception that this package raises."""

from ferrule._abi import Status


class Error(Exception):
    """A failure, whose message names the cause. `status` is the C library's code for its kind."""

    __module__ = "ferrule"

    def __init__(self, message: str, status: int = Status.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.status = int(status)


def missing_extra(needs: str, extra: str, cause: Exception) -> Error:
    """Names no package, since the one called ferrule in an index may be somebody else's."""
    remedy = f"`pip install '.[{extra}]'` in Ferrule's source folder"
    return Error(f"{needs} {remedy}: {cause}", Status.UNSUPPORTED)
