"""Log-probabilities, in the forms of the chat and the completions API."""

import codecs
from collections.abc import Sequence
from typing import Any

from ferrule.server.vocabulary import Vocabulary

_IMPOSSIBLE = -9999.0  # JSON has no infinity


def _likeliest_first(scores: dict[int, float]) -> list[tuple[int, float]]:
    finite = [(token, max(score, _IMPOSSIBLE)) for token, score in scores.items()]
    return sorted(finite, key=lambda each: -each[1])


def for_chat(
    vocabulary: Vocabulary, tokens: Sequence[int], scores: Sequence[dict[int, float]], top: int
) -> dict[str, Any]:
    def entry(token: int, score: float) -> dict[str, Any]:
        return {
            "token": vocabulary.spelling(token),
            "logprob": max(score, _IMPOSSIBLE),
            "bytes": list(vocabulary.tokens[token]),
        }

    content = [
        entry(token, each[token])
        | {"top_logprobs": [entry(*other) for other in _likeliest_first(each)[:top]]}
        for token, each in zip(tokens, scores, strict=True)
    ]
    return {"content": content, "refusal": None}


def for_completion(
    vocabulary: Vocabulary,
    tokens: Sequence[int],
    scores: Sequence[dict[int, float] | None],
    offsets: list[int],
) -> dict[str, Any]:
    def by_spelling(each: dict[int, float]) -> dict[str, float]:
        spelled: dict[str, float] = {}
        for token, score in _likeliest_first(each):
            spelled.setdefault(vocabulary.spelling(token), score)
        return spelled

    return {
        "tokens": list(map(vocabulary.spelling, tokens)),
        "token_logprobs": [
            max(each[token], _IMPOSSIBLE) if each else None
            for token, each in zip(tokens, scores, strict=True)
        ],
        "top_logprobs": [each and by_spelling(each) for each in scores],
        "text_offset": offsets,
    }


class Offsets:
    """Where each token of one choice starts in its text, in characters."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._next = 0

    def of_prompt(self, tokens: Sequence[int], text: str) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(min(self._next, len(text)))
            piece = self._decoder.decode(self._vocabulary.tokens[token])
            if not text.startswith(piece, self._next):  # the tokenizer added it, or its space
                piece = "" if token in self._vocabulary.special else piece.removeprefix(" ")
            self._next += len(piece)
        self._next = len(text)
        return offsets

    def of_output(self, tokens: Sequence[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._next)
            if token not in self._vocabulary.special:
                self._next += len(self._decoder.decode(self._vocabulary.tokens[token]))
        return offsets
