"""Text to ids and back, from either of the two tokenizer formats."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from jaxinfer.errors import ModelError
from jaxinfer.loading.source import Source

# The protobuf `normalizer_spec { add_dummy_prefix: false }`. Appended to a model, it overrides that field.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"
_LONG_TEXT = 20_000  # characters

# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from 256 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(code): byte for code, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}), 256)}


class Codec(Protocol):
    size: int  # one past the highest id

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str:
        """Leaves out special tokens."""

    def pieces(self) -> dict[int, str | None]:
        """Each id's piece of text, or None for a special or added token."""

    def spell(self, token: int) -> bytes: ...


def _spell_piece(piece: str) -> bytes:
    """In SentencePiece's way."""
    byte = re.fullmatch("<0x([0-9A-F]{2})>", piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("\u2581", " ").encode()


class JsonCodec:
    """tokenizer.json."""

    def __init__(self, source: Source) -> None:
        from tokenizers import Tokenizer

        text = source.read_text("tokenizer.json")
        try:
            self._tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"{source.folder / 'tokenizer.json'} is damaged ({error}); download it again") from error
        # Some files keep these from training, and would change a prompt in silence.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.size: int = max(self._tokenizer.get_vocab().values(), default=-1) + 1
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._is_byte_level = self._tokenizer.decoder is not None and self._tokenizer.decoder.decode(["\u0120"]) == " "

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if len(text) > _LONG_TEXT:  # only a batch lets other threads run meanwhile
            return self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids))

    def pieces(self) -> dict[int, str | None]:
        pieces = {token: piece for piece, token in self._tokenizer.get_vocab().items()}
        return pieces | dict.fromkeys(self._added)

    def spell(self, token: int) -> bytes:
        piece = self._tokenizer.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self._is_byte_level and _BYTES.keys() >= set(piece):
            return bytes(_BYTES[letter] for letter in piece)
        return _spell_piece(piece)


class SentencePieceCodec:
    """tokenizer.model, with the tokens and options that tokenizer_config.json adds."""

    def __init__(self, source: Source, settings: Mapping[str, Any]) -> None:
        from sentencepiece import SentencePieceProcessor

        path = source.path("tokenizer.model")
        try:
            self._pieces = SentencePieceProcessor(model_file=str(path))
            self._unprefixed = SentencePieceProcessor(model_proto=path.read_bytes() + _NO_DUMMY_PREFIX)
        except (OSError, RuntimeError, ValueError) as error:
            raise ModelError(f"{path} is not a SentencePiece model ({error}); download it again") from error
        # A text gains a leading space at its start; in legacy mode, after each special token too.
        self._at_start = self._unprefixed if settings.get("add_prefix_space") is False else self._pieces
        self._after_special = self._at_start if settings.get("legacy") else self._unprefixed

        pieces = self._pieces
        self._start = [pieces.bos_id()] if settings.get("add_bos_token", True) and pieces.bos_id() >= 0 else []
        self._end = [pieces.eos_id()] if settings.get("add_eos_token") and pieces.eos_id() >= 0 else []
        self._special = {token for token in range(len(pieces)) if pieces.is_control(token) or pieces.is_unknown(token)}
        self._whole: dict[str, int] = {pieces.id_to_piece(token): token for token in self._special}
        self._whole |= source.read_json("added_tokens.json", optional=True)
        for token, entry in (settings.get("added_tokens_decoder") or {}).items():
            self._whole[entry["content"]] = int(token)
            if entry.get("special"):
                self._special.add(int(token))
        self._whole_text = {token: text for text, token in self._whole.items()}
        self._splitter = re.compile(f"({'|'.join(map(re.escape, sorted(self._whole, key=len, reverse=True)))})")
        self.size: int = max(len(pieces), max(self._whole_text) + 1)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        first, *rest = self._splitter.split(text)
        ids = self._at_start.encode(first)
        for whole, after in zip(rest[::2], rest[1::2], strict=True):
            ids += [self._whole[whole], *self._after_special.encode(after)]
        return self._start + ids + self._end if add_special_tokens else ids

    def decode(self, ids: Sequence[int]) -> str:
        shown = [token for token in ids if token not in self._special and token < self.size]
        # The library passes a piece that it does not know through as text.
        pieces = [
            self._pieces.id_to_piece(token) if token < len(self._pieces) else self._whole_text.get(token, "")
            for token in shown
        ]
        return self._pieces.decode_pieces(pieces) if pieces else ""

    def pieces(self) -> dict[int, str | None]:
        pieces = {token: self._pieces.id_to_piece(token) for token in range(len(self._pieces))}
        return pieces | dict.fromkeys(self._whole_text)

    def spell(self, token: int) -> bytes:
        if token in self._whole_text or token >= len(self._pieces):
            return self._whole_text.get(token, "").encode()
        return _spell_piece(self._pieces.id_to_piece(token))
