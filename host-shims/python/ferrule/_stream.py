"""A continuation that is read while it is generated."""

import contextlib
import weakref

from ferrule._engine import Submission
from ferrule._errors import Error
from ferrule._result import Result


def _cancel(submission: Submission) -> None:
    with contextlib.suppress(Error), submission.lifetime.use():  # a closed model has no requests
        submission.cancel()


class Stream:
    """Yields pieces of text. Closing it, or dropping it, cancels the request.

    `result` holds everything that was read so far.
    """

    def __init__(self, submission: Submission, model: object) -> None:
        self._submission = submission
        self._model = model  # collecting it would close it
        self.result: Result = submission.results[0]
        weakref.finalize(self, _cancel, submission)
        with submission.lifetime.use():
            submission.submit()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        try:
            while self.result.finish_reason is None:
                with self._submission.lifetime.use():
                    if text := self._submission.advance(0):
                        return text
        except BaseException:
            self.close()
            raise
        if self._submission.abandoned:
            self._submission.lifetime.check_open()  # a reader must not take the text for whole
        raise StopIteration

    def close(self) -> None:
        """Cancels the request, unless it has finished."""
        _cancel(self._submission)

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
