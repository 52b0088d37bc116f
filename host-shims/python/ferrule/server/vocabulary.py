"""A model's tokens as bytes, for log-probabilities and for grammars."""

from ferrule._tokenizer import BorrowedTokenizer


class Vocabulary:
    """Has an entry for each of `size` logits, whether the tokenizer has more ids or fewer."""

    def __init__(self, tokenizer: BorrowedTokenizer, size: int) -> None:
        tokens, special = tokenizer.list_tokens()
        self.tokens = tokens[:size] + [b""] * (size - len(tokens))
        self.special = frozenset(token for token in special if token < size)

    def spelling(self, token: int) -> str:
        """Its text, or for a part of a character its bytes, as OpenAI writes them."""
        try:
            return self.tokens[token].decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.tokens[token])
