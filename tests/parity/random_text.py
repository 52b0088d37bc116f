"""Seeded text that is hard on a tokenizer: many scripts, emoji, marks, spaces and added tokens."""

import random

WORDS = """
the of and to in is that it was for on are as with they be at one have this from or had by word
token model runtime plugin international unbelievable HTTPServer camelCase snake_case McDonald
I'm you're she'll we've he'd it's don't I'M YOU'RE IT'S o'clock it'ſ 3.14159 1,000,000 2024-06-01
x86_64 0xFF $9.99 50% https://example.com/a?b=c&d=e <div> </div> {"key": [1,2]} f(x)=>x+1; // ###
naïve café Straße Ångström İstanbul việt œuvre привет мир Ελλάδα שלום مرحبا नमस्ते বাংলা தமிழ் สวัสดี
你好 世界 日本語 ひらがな カタカナ ｶﾀｶﾅ 한국어 ﬁne ① ½ Ⅷ ٣٤٥ １２３ <0x41> <0xE2> ▁ ▁▁the Ġ Ċ
""".split()  # noqa: SIM905

# Each has the same classes in Unicode 14, which PCRE2 10.42 knows, as in later versions.
SCRIPTS = [
    (0x0000, 0x007F),  # ASCII, with NUL and the other controls
    (0x0021, 0x007E),
    (0x0030, 0x0039),
    (0x0061, 0x007A),
    (0x0080, 0x024F),  # Latin
    (0x0300, 0x036F),  # combining marks
    (0x0370, 0x052F),  # Greek, Cyrillic
    (0x0530, 0x06FF),  # Armenian, Hebrew, Arabic
    (0x0900, 0x09FB),  # Devanagari, Bengali
    (0x0B80, 0x0BFF),  # Tamil
    (0x0E00, 0x0E7F),  # Thai
    (0x0F00, 0x10FF),  # Tibetan, Myanmar, Georgian
    (0x1100, 0x11FF),  # Hangul jamo
    (0x1200, 0x137F),  # Ethiopic
    (0x1E00, 0x1FFF),  # precomposed Latin and Greek
    (0x2000, 0x23FF),  # punctuation, currency, number forms, mathematics
    (0x2460, 0x27BF),  # enclosed characters, boxes, dingbats
    (0x3000, 0x30FF),  # CJK punctuation, kana
    (0x4E00, 0x9FFF),  # Han
    (0xAC00, 0xD7A3),  # Hangul
    (0xF8F0, 0xFFFF),  # private use, compatibility forms, noncharacters
    (0x1D400, 0x1D7FF),  # mathematical letters
    (0x1F300, 0x1F64F),  # emoji
    (0x20000, 0x2A6D6),  # Han beyond 16 bits
    (0x10FFF0, 0x10FFFF),
]

SPACES = [*"      \n\n\t\r\v\f\x1c\x85\xa0\u1680\u180e\u2003\u200b\u2028\u202f\u3000\ufeff", "\r\n"]

CLUSTERS = [
    "\U0001f468\u200d\U0001f469\u200d\U0001f467",
    "\U0001f44d\U0001f3fd",
    "\U0001f1ef\U0001f1f5",
    "\u2764\ufe0f",
    "1\ufe0f\u20e3",
    "e\u0301",
    "a\u0307\u0323",
    "o" + "\u0301\u0316\u0334\u031b" * 6,
    "\u1112\u1161\u11ab",
    "\uac00\u11a7",
    "a\u0345\u1df6\u0334\u0301",  # these three are newer than the oracle's normalizers
    "\U00011935\U00011930",
    "\u32ff",
    "\u212b",
    "\u0958",
    "\ufffd",
]


def script_run(rng, longest):
    first, last = rng.choice(SCRIPTS)
    return "".join(chr(rng.randint(first, last)) for _ in range(rng.randint(1, longest)))


def fragment(rng, added):
    kind = rng.randrange(20)
    if kind < 6:
        return rng.choice(["", " ", " "]) + rng.choice(WORDS)
    if kind < 11:
        return script_run(rng, 7)
    if kind < 14:
        return "".join(rng.choices(SPACES, k=rng.randint(1, 3)))
    if kind == 14:
        return rng.choice("  \n\t=a0.") * rng.randint(2, 40)
    if kind == 15:
        return rng.choice(CLUSTERS)
    token = rng.choice(added)
    return token[: rng.randint(1, len(token))] if kind == 16 else token


def random_texts(seed, count, added=()):
    """`added` holds texts to scatter whole and cut short, such as a tokenizer's added tokens."""
    rng = random.Random(seed)
    added = sorted(added) or WORDS
    return ["".join(fragment(rng, added) for _ in range(rng.randint(0, 12))) for _ in range(count)]
