"""Turns text into block hashes, and tokenizes only what has not been seen before.

Text is cut into pieces at places where the tokenizer cuts it anyway: before the token that
separates messages, and between two words of a long message. A piece is cached under a hash of
all the text up to its end, so the next turn of a conversation tokenizes only its new messages.
The cache keeps hashes, and no more of a prompt than the few tokens after a piece's last block.
"""

import re
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from tokenizers import CompiledTokenizer
from xxhash import xxh3_64_intdigest

from epd_proxy.memo import Memo
from epd_proxy.prompt.allowance import TooCostlyError
from epd_proxy.prompt.blocks import BLOCK_BYTES, BLOCK_TOKENS, TOKEN_BYTES, chain, pack
from epd_proxy.scheduler.prefix_index import Prompt

PIECE_BYTES = 4096
# The tokens of a longer piece would hold up the event loop while they are packed.
_MAX_PIECE_BYTES = 512 << 10
CACHE_BYTES = 32 << 20
_BETWEEN_WORDS = re.compile(rb"[a-z] [a-z]")
_SAMPLE = "One line,\n  and 2024 more. \n\ndef f(x):\n\treturn x  # naïve 文字 we'll see it \n"


class Position(NamedTuple):
    """How far a text has been hashed."""

    root: int
    # This is the hash of all the text so far.
    text_hash: int
    hashes: bytes
    # These tokens begin the next block.
    rest: bytes

    def as_prompt(self, closing: bytes = b"") -> Prompt:
        hashes, rest = array("Q", self.hashes), self.rest
        if closing:
            last, rest = _split_blocks(hashes[-1] if hashes else self.root, rest + closing)
            hashes.frombytes(last)
        return Prompt(len(hashes) * BLOCK_TOKENS + len(rest) // TOKEN_BYTES, hashes, BLOCK_TOKENS)


class Encoder:
    def __init__(
        self, tokenizer: CompiledTokenizer, sample_chat: str = "", cache_bytes: int = CACHE_BYTES
    ) -> None:
        self._tokenizer = tokenizer
        self.separator = self._find_separator(sample_chat)
        self._cuts_words = self._can_cut_between_words()
        self._opening, self._closing = self._special_tokens()
        self._known: Memo[tuple[bytes, bytes]] = Memo(cache_bytes)

    def hash_text(
        self, text: str, root: int, add_special_tokens: bool, max_new_bytes: float
    ) -> Prompt:
        end = self.advance(self.start(root, add_special_tokens), text, max_new_bytes)
        return end.as_prompt(self._closing if add_special_tokens else b"")

    def start(self, root: int, add_special_tokens: bool = False) -> Position:
        opening = self._opening if add_special_tokens else b""
        return Position(root, xxh3_64_intdigest(opening, root), b"", opening)

    def advance(self, start: Position, text: str, max_new_bytes: float) -> Position:
        """Raise TooCostlyError if more than `max_new_bytes` would have to be tokenized."""
        data = text.encode()
        key, hashes, rest = start.text_hash, array("Q", start.hashes), start.rest
        left_bytes = len(data)
        for chunk in self._pieces(data):
            key = xxh3_64_intdigest(chunk, key)
            piece = self._known.get(key)
            if piece is None:
                if left_bytes > max_new_bytes or len(chunk) > _MAX_PIECE_BYTES:
                    raise TooCostlyError
                tokens = rest + pack(self._encode(chunk.decode()))
                piece = _split_blocks(hashes[-1] if hashes else start.root, tokens)
                self._known.put(key, piece, len(piece[0]))
            hashes.frombytes(piece[0])
            rest = piece[1]
            left_bytes -= len(chunk)
        return Position(start.root, key, hashes.tobytes(), rest)

    def token_ids(self, text: str, add_special_tokens: bool) -> list[int]:
        """Return the tokens that `hash_text` hashes."""
        body = b"".join(pack(self._encode(chunk.decode())) for chunk in self._pieces(text.encode()))
        tokens = self._opening + body + self._closing if add_special_tokens else body
        return array("I", tokens).tolist()

    def _pieces(self, data: bytes) -> Iterator[bytes]:
        separator = self.separator
        start = 0
        while start < len(data):
            end = data.find(separator, start + 1) if separator else -1
            if end < 0:
                end = len(data)
            while self._cuts_words and end - start > PIECE_BYTES:
                gap = _BETWEEN_WORDS.search(
                    data, start + PIECE_BYTES, min(end, start + _MAX_PIECE_BYTES)
                )
                if gap is None:
                    break
                yield data[start : gap.start() + 1]
                start = gap.start() + 1
            yield data[start:end]
            start = end

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, padding=None, truncation=None
        ).ids

    def _survives_cut(self, before: str, after: str) -> bool:
        return self._encode(before) + self._encode(after) == self._encode(before + after)

    def _find_separator(self, sample_chat: str) -> bytes:
        """Find the template's most frequent special token that ignores its neighbours."""
        candidates = [
            token.content
            for token in self._tokenizer.added_tokens.values()
            if token.special
            and token.content in sample_chat
            and not (token.lstrip or token.single_word or token.normalized)
            and self._survives_cut(_SAMPLE, token.content + _SAMPLE)
        ]
        return max(candidates, key=sample_chat.count, default="").encode()

    def _can_cut_between_words(self) -> bool:
        added = (token.content.encode() for token in self._tokenizer.added_tokens.values())
        if any(_BETWEEN_WORDS.search(content) for content in added):
            return False
        # A vocabulary with tokens of several words would join these common pairs.
        pairs = [("of", " the"), ("in", " a"), ("it", " is"), ("one", " more")]
        return all(self._survives_cut(_SAMPLE + left, right + _SAMPLE) for left, right in pairs)

    def _special_tokens(self) -> tuple[bytes, bytes]:
        """Return what the tokenizer puts before and after a text."""
        bare = pack(self._encode("a b"))
        opening, _, closing = pack(self._encode("a b", add_special_tokens=True)).partition(bare)
        return opening, closing


def _split_blocks(parent: int, tokens: bytes) -> tuple[bytes, bytes]:
    """Return the full blocks' hashes, and the tokens that are left."""
    hashes = chain(parent, tokens)
    return hashes.tobytes(), tokens[len(hashes) * BLOCK_BYTES :]
