"""JSON schemas as bitmasks, through llguidance."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import llguidance

from ferrule._abi import Status
from ferrule._errors import Error
from ferrule.server.vocabulary import Vocabulary

# With free whitespace, a small model can fill the context with it.
_LAYOUT: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


class _Tokens:
    """A tokenizer, in the form that llguidance wraps."""

    bos_token_id = None

    def __init__(
        self, vocabulary: Vocabulary, end_token: int, encode: Callable[[str], list[int]]
    ) -> None:
        self.tokens = vocabulary.tokens
        self.special_token_ids = sorted(vocabulary.special)
        self.eos_token_id = end_token
        self._special = vocabulary.special
        self._encode = encode
        self._plain = {
            spelled: token
            for token, spelled in enumerate(self.tokens)
            if token not in self._special
        }
        self._longest = max(map(len, self._plain))

    def __call__(self, text: bytes) -> list[int]:
        """Tokens for text that the grammar forces. They must spell exactly that, in mid-reply."""
        ids = self._encode(text.decode())
        are_plain = all(token < len(self.tokens) and token not in self._special for token in ids)
        if are_plain and b"".join(self.tokens[token] for token in ids) == text:
            return ids
        return self._longest_first(text)

    def _longest_first(self, text: bytes) -> list[int]:
        """For where the tokenizer would add a space, normalise, or find a special token."""
        ids, start = [], 0
        while start < len(text):
            ends = range(min(start + self._longest, len(text)), start, -1)
            if (end := next((end for end in ends if text[start:end] in self._plain), None)) is None:
                break
            ids.append(self._plain[text[start:end]])
            start = end
        return ids


class Grammar:
    """Follows one sequence. It is for one thread at a time."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def next_bitmask(self, tokens: Sequence[int] = ()) -> bytes:
        """What may follow these new tokens."""
        self._matcher.consume_tokens(list(tokens))
        bitmask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            reason = self._matcher.get_error().removesuffix("\n<non-verbose/>")
            message = f"the schema of response_format cannot be followed: {reason}"
            raise Error(message, Status.UNSUPPORTED)
        return bitmask


class Grammars:
    """Compiles schemas for one model. `encode` adds no special tokens."""

    def __init__(
        self, vocabulary: Vocabulary, end_tokens: list[int], encode: Callable[[str], list[int]]
    ) -> None:
        if not end_tokens:
            message = "response_format needs an end token, and the model has none"
            raise Error(message, Status.UNSUPPORTED)
        tokens = llguidance.TokenizerWrapper(_Tokens(vocabulary, end_tokens[0], encode))
        self._tokenizer = llguidance.LLTokenizer(tokens, eos_token=end_tokens)

    def compile(self, schema: dict[str, Any]) -> Grammar:
        """What is wrong with the schema shows in the first bitmask, if not here."""
        try:
            text = json.dumps(schema, allow_nan=False)
            source = llguidance.LLMatcher.grammar_from_json_schema(text, defaults=_LAYOUT)
        except (ValueError, RecursionError) as error:
            raise Error(f"the schema of response_format is not valid: {error}") from None
        limits = llguidance.LLParserLimits(verbose_errors=False)
        return Grammar(llguidance.LLMatcher(self._tokenizer, source, log_level=0, limits=limits))
