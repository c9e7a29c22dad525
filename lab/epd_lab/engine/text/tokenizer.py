"""A tokenizer that needs no files, and a model's real one behind the same interface."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Protocol

from epd_lab.errors import InputError

# Answers are made of these words. Each is one token in the usual vocabularies.
WORDS = tuple(
    f" {word}"
    for word in """the of and to in is for that with on as it by at from this be are or an was not
    have can will one all more time new first work each way part long next last open small good
    line state place point water light stone river tree house green blue over under""".split()  # noqa: SIM905
)


class Tokenizer(Protocol):
    eos_id: int
    # This is None if any id is acceptable.
    vocab_size: int | None

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]: ...
    def pieces(self, ids: Sequence[int]) -> list[str]: ...
    def decode(self, ids: Sequence[int]) -> str: ...


class WordTokenizer:
    """Makes about one token a word. An id is a checksum of its text, so all engines agree."""

    _MARKER = "</?(?:think|tool_call)>"
    _PIECE = re.compile(rf"<\|\w{{1,16}}\|>|{_MARKER}| ?\w{{1,12}}| (?!{_MARKER})[^\w\s]|\W")
    # As in real vocabularies, an emoji takes several tokens: here, one for each of its bytes.
    _EMOJI = re.compile("([\U00010000-\U0010ffff])")
    # These ids lie above those that load generators draw, and below 2^31.
    _FIRST_ID = 1 << 20
    _FIRST_BYTE_ID = _FIRST_ID - 256
    _REMEMBERED_PIECES = 200_000
    # The engines of one process share what they have seen.
    _ids: ClassVar[dict[str, int]] = {}
    _pieces: ClassVar[dict[int, str]] = {}

    def __init__(self) -> None:
        self.vocab_size: int | None = None
        self.eos_id = self._learn("<|im_end|>")

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if len(self._ids) > self._REMEMBERED_PIECES:
            self._ids.clear()
            self._pieces.clear()
        known = self._ids.get
        ids: list[int] = []
        for place, run in enumerate([text] if text.isascii() else self._EMOJI.split(text)):
            if place % 2:
                ids += [self._FIRST_BYTE_ID + byte for byte in run.encode()]
            else:
                ids += [known(piece) or self._learn(piece) for piece in self._PIECE.findall(run)]
        return ids

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self.decode([token]) for token in ids]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._bytes, ids)).decode(errors="replace")

    def _bytes(self, token: int) -> bytes:
        """An id that this process has not seen as text reads as some word."""
        if self._FIRST_BYTE_ID <= token < self._FIRST_ID:
            return bytes([token - self._FIRST_BYTE_ID])
        return self._pieces.get(token, WORDS[token % len(WORDS)]).encode(errors="replace")

    def _learn(self, piece: str) -> int:
        checksum = zlib.crc32(piece.encode(errors="surrogatepass"))
        token = self._ids[piece] = self._FIRST_ID + (checksum >> 2)
        self._pieces[token] = piece
        return token


class ModelTokenizer:
    def __init__(self, path: Path, eos_token: str) -> None:
        import tokenizers

        try:
            self._inner = tokenizers.Tokenizer.from_file(str(path)).compile()
        except Exception as error:  # The library raises no narrower type.
            raise InputError(f"cannot load the tokenizer {path}: {error}") from None
        self.vocab_size: int | None = self._inner.get_vocab_size()
        self.eos_id: int = self._inner.token_to_id(eos_token) or 0

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self._inner.encode(text, add_special_tokens=add_special_tokens).ids

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._inner.id_to_token(token) or "" for token in ids]

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids), skip_special_tokens=False)
