"""Failures, as the OpenAI API reports them."""

from typing import Any

from ferrule._abi import Status
from ferrule._errors import Error

_HTTP_STATUSES = {
    Status.INVALID_ARGUMENT: 400,
    Status.NOT_FOUND: 400,
    Status.BAD_FILE: 400,
    Status.UNSUPPORTED: 400,
    Status.BUSY: 429,
    Status.WRONG_STATE: 503,
}
_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class HttpError(Error):
    """A failure for which the library has no status."""

    def __init__(self, http_status: int, message: str) -> None:
        super().__init__(message)
        self.http_status = http_status


def http_status(error: Error) -> int:
    if isinstance(error, HttpError):
        return error.http_status
    return next((code for status, code in _HTTP_STATUSES.items() if status == error.status), 500)


def error_body(error: Error) -> dict[str, Any]:
    status = http_status(error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": str(error), "type": kind, "param": None, "code": status}}
