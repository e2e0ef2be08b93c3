"""A byte-level BPE vocabulary, merged until every word of the corpus is one token."""

import re
from collections import Counter
from itertools import pairwise
from random import Random

from .corpus import END, OFF_TOPIC_ANSWER, OFF_TOPIC_OPENINGS, SMALL_WORDS, START, document

SPECIAL = ["<|endoftext|>", START, END]
# The qwen35 pre-tokenizer, cut down to what the corpus holds: letters, single spaces, punctuation and newlines.
WORD = re.compile(r"<\|\w+\|>| ?[A-Za-z]+| ?[^\sA-Za-z]|\s")


def byte_symbols() -> list[str]:
    """GPT-2's printable stand-in for each byte: a space is Ġ and a newline is Ċ."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


SYMBOLS = byte_symbols()


def spell(word: str) -> list[str]:
    return [SYMBOLS[byte] for byte in word.encode()]


def join_pair(pieces: list[str], pair: tuple[str, str]) -> list[str]:
    joined: list[str] = []
    for piece in pieces:
        if joined and (joined[-1], piece) == pair:
            joined[-1] += piece
        else:
            joined.append(piece)
    return joined


def learn_merges(words: set[str]) -> list[tuple[str, str]]:
    """Join the commonest pair of neighbours until none is left. Each word counts once, which favours shared pieces."""
    spellings = [spell(word) for word in sorted(words)]
    merges = []
    while pairs := Counter(pair for pieces in spellings for pair in pairwise(pieces)):
        best = max(pairs, key=pairs.__getitem__)
        merges.append(best)
        spellings = [join_pair(pieces, best) for pieces in spellings if len(pieces) > 1]
    return merges


class Vocabulary:
    def __init__(self) -> None:
        random = Random("vocabulary")
        texts = [span.text for _ in range(1000) for span in document(random, with_off_topic=False)]
        texts += [*OFF_TOPIC_OPENINGS, OFF_TOPIC_ANSWER, " ".join(SMALL_WORDS)]
        self.merges = learn_merges({word for text in texts for word in WORD.findall(text)} - set(SPECIAL))
        self.tokens = [*SYMBOLS, *dict.fromkeys(left + right for left, right in self.merges), *SPECIAL]
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        self.ranks = {pair: rank for rank, pair in enumerate(self.merges)}
        self.known_words = {token: [self.ids[token]] for token in SPECIAL}

    def encode(self, text: str) -> list[int]:
        return [token for word in WORD.findall(text) for token in self.encode_word(word)]

    def encode_word(self, word: str) -> list[int]:
        if word not in self.known_words:
            pieces = spell(word)
            while pairs := [pair for pair in pairwise(pieces) if pair in self.ranks]:
                pieces = join_pair(pieces, min(pairs, key=self.ranks.__getitem__))
            self.known_words[word] = [self.ids[piece] for piece in pieces]
        return self.known_words[word]
