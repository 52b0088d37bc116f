"""Ferrule's tokenizer beside the tokenizers package's."""

import random

import tokenizers

import ferrule
import tokenizer_files as files
from random_text import random_texts

BEHAVIORS = ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]


class Pair:
    """One file, read by both."""

    def __init__(self, path):
        self.ours = ferrule.Tokenizer(path)
        self.oracle = tokenizers.Tokenizer.from_file(str(path))
        self.oracle.no_truncation()
        self.oracle.no_padding()
        self.added = self.oracle.get_added_tokens_decoder()

    def texts(self, seed, count):
        contents = [self.added[i].content for i in sorted(self.added)]
        return random_texts(seed, count, contents[:200])

    def random_ids(self, seed, count):
        """Favours the ids that are single bytes, and has some past the last."""
        rng = random.Random(seed)
        size = self.oracle.get_vocab_size()
        pools = [range(size), range(300), range(300), [*self.added, size, size + 99]]
        return [
            [rng.choice(rng.choice(pools)) for _ in range(rng.randint(0, 12))] for _ in range(count)
        ]

    def check_encode(self, texts, add_special_tokens=True):
        expected = self.oracle.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        id_lists = [encoding.ids for encoding in expected]
        for text, ids in zip(texts, id_lists, strict=True):
            assert self.ours.encode(text, add_special_tokens) == ids, ascii(text[:500])
        return id_lists

    def check_decode(self, id_lists):
        for i, ids in enumerate(id_lists):
            skip = i % 2 == 0
            assert self.ours.decode(ids, skip) == self.oracle.decode(ids, skip), ids[:500]

    def check_stream(self, id_lists):
        """Python decodes each piece strictly, so a split character would raise."""
        for i, ids in enumerate(id_lists):
            skip = i % 2 == 0
            assert "".join(self.stream(ids, (), skip)) == self.oracle.decode(ids, skip), ids

    def stream(self, ids, context=(), skip=True):
        decoder = self.ours.stream_decoder(context, skip)
        return [*map(decoder.push, ids), decoder.finish()]


def check_variant(contents, folder, count=500):
    pair = Pair(files.write(contents, folder))
    id_lists = pair.check_encode(pair.texts(9, count))[:100] + pair.random_ids(10, 200)
    pair.check_decode(id_lists)
    pair.check_stream(id_lists)
