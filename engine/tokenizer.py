"""Text to token ids and back, from the vocabulary in a model's own file.

Encoding has three stages: cut out the special tokens, cut what remains into words (`pretokenizers.py`), and merge
each word's characters into tokens (`subwords.py`). Decoding only joins bytes.
"""

import codecs
import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from .. import weights
from .chat_template import render_template
from .errors import EngineError
from .pretokenizers import PRE_TOKENIZERS, pre_tokenizer
from .subwords import BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED, ByteLevelBPE, SentencePiece, unspell

LONGEST_TEXT = 2**23  # characters: about two million tokens
_SPECIAL = (UNKNOWN, CONTROL, USER_DEFINED)  # matched whole in text, and stored as they are written
_FILLER = re.compile(r"\[PAD\d+\]")  # converters' names for rows that only round the embedding matrix up
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_NORMALISERS = ("remove_extra_whitespaces", "precompiled_charsmap", "normalizer.lowercase", "normalizer.strip_accents")
# A file names one end token, but a model may end its turn with another.
_END_OF_TURN = frozenset(
    {"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "<end_of_turn>"}
    | {"<|EOT|>", "<EOT>", "<eos>", "<｜end▁of▁sentence｜>"}
)


class Tokenizer:
    """A model's vocabulary and chat template. Nothing is built until it is first needed."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.tokens: list[str] = self._list("tokens", str)  # as the file spells them
        self._types: list[int] = self._list("token_type", int, default=NORMAL)
        self._is_sentencepiece = self._setting("model") == "llama"
        self._space_prefix = self._is_sentencepiece and bool(self._setting("add_space_prefix", True))
        self.bos_id = self._token_id(self._setting("bos_token_id", 1 if self._is_sentencepiece else None))
        self._eos_id = self._token_id(self._setting("eos_token_id", 2 if self._is_sentencepiece else None))

    def __len__(self) -> int:
        return len(self.tokens)

    # Text to ids

    def encode(self, text: str, add_bos: bool = False) -> list[int]:
        """The ids of a text. A special token's text, such as "<|im_end|>", becomes that token."""
        if not isinstance(text, str):
            raise EngineError(f"The text to encode must be a string, not {type(text).__name__}.")
        if len(text) > LONGEST_TEXT:
            raise EngineError(f"The text has {len(text):,} characters, and the limit is {LONGEST_TEXT:,}. Shorten it.")
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # what wasn't UTF-8 becomes U+FFFD
        if self._setting("normalizer.nfc"):
            text = unicodedata.normalize("NFC", text)
        merge = self._subwords.encoder_for(text)
        present = sorted((token for token in self._special_ids if token in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]

        ids = [self.bos_id] if add_bos and self.bos_id is not None else []
        for place, part in enumerate(parts):  # plain text and special tokens alternate
            if place % 2:
                ids.append(self._special_ids[part])
            elif part:
                ids += merge(" " + part if self._space_prefix else part)
        return ids

    def encode_prompt(self, text: str, raw: bool = False) -> list[int]:
        """The ids that ask a model something: one user's turn, or plain text if `raw` or there is no template."""
        if self.has_chat_template and not raw:
            return self.encode(self.render_chat([{"role": "user", "content": text}]))  # a template writes its own BOS
        if not raw:
            logging.getLogger("cutaway").info("This file has no chat template, so the model continues plain text.")
        rule = PRE_TOKENIZERS.get(str(self._setting("pre")))
        ids = self.encode(text, self._setting("add_bos_token", self._is_sentencepiece or (rule and rule.adds_bos)))
        if self._setting("add_eos_token") and self._eos_id is not None:
            ids.append(self._eos_id)
        return ids[1:] if ids[:2] == [self.bos_id] * 2 else ids

    @property
    def has_chat_template(self) -> bool:
        return bool(self._metadata.get("tokenizer.chat_template"))

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """A conversation as text, ending where the reply starts. Variables (enable_thinking) go to the template."""
        if not self.has_chat_template:
            raise EngineError("This model has no chat template. Give it plain text, or use an instruction-tuned model.")
        if not isinstance(messages, Sequence) or not all(isinstance(m, Mapping) and "role" in m for m in messages):
            raise EngineError('Messages must be a list such as [{"role": "user", "content": "Hello"}].')
        defaults = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
        for name, id in (("bos_token", self.bos_id), ("eos_token", self._eos_id)):
            defaults[name] = "" if id is None else self.tokens[id]
        return render_template(str(self._metadata["tokenizer.chat_template"]), defaults | variables)

    # Ids to text

    def token_bytes(self, id: int) -> bytes:
        """What a token stands for, which may be part of a character. The rows that pad a vocabulary are empty."""
        if id < 0:
            raise EngineError(f"There is no token {id}: ids run from 0 to {len(self) - 1}.")
        if id >= len(self) or self._is_filler(id):
            return b""
        token, kind = self.tokens[id], self._types[id]
        if kind in _SPECIAL:
            return token.encode()
        if kind == BYTE and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        return token.replace("▁", " ").encode() if self._is_sentencepiece else unspell(token)

    def piece(self, id: int) -> str:
        r"""One token's text for display, with the bytes of an incomplete character as \xNN."""
        return self.token_bytes(id).decode(errors="backslashreplace")

    def decode(self, ids: Iterable[int]) -> str:
        """The inverse of `encode`. For text that continues other text, `stream` keeps the first space."""
        parts, starts_text = [], True
        for id in ids:
            part, special = self.token_bytes(id), id < len(self) and self._types[id] in _SPECIAL
            parts.append(part.removeprefix(b" ") if self._space_prefix and starts_text and not special else part)
            starts_text = special or (starts_text and not part)
        return b"".join(parts).decode(errors="replace")

    def stream(self) -> "TextStream":
        return TextStream(self)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens with which the model ends its turn."""
        listed = self._setting("eos_token_ids")
        ids = [self._eos_id, self._setting("eot_token_id"), self._setting("eom_token_id")]
        ids += listed if isinstance(listed, list) else []
        ids += [id for id, token in enumerate(self.tokens) if token in _END_OF_TURN]
        if (id := self._special_ids.get("</s>")) is not None and self._types[id] == CONTROL:  # elsewhere, it is HTML
            ids.append(id)
        return frozenset(id for id in map(self._token_id, ids) if id is not None)

    # The file's metadata

    def _setting(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)

    def _list(self, key: str, item_type: type, default: Any = None) -> list[Any]:
        """An array of the vocabulary. Those with a default have one item for each token."""
        items = self._setting(key, [] if default is None else [default] * len(self))
        if (
            not isinstance(items, list)
            or (items and not isinstance(items[0], item_type))
            or (default is not None and len(items) != len(self))
        ):
            raise EngineError(f"This model's tokenizer.ggml.{key} is damaged. Use another file of it.")
        return items

    def _token_id(self, value: Any) -> int | None:
        return value if isinstance(value, int) and 0 <= value < len(self) else None

    def _is_filler(self, id: int) -> bool:
        return self._types[id] == UNUSED or (self._types[id] != NORMAL and bool(_FILLER.fullmatch(self.tokens[id])))

    @cached_property
    def _special_ids(self) -> dict[str, int]:
        ids = [id for id, kind in enumerate(self._types) if kind in _SPECIAL]
        return {self.tokens[id]: id for id in ids if self.token_bytes(id)}

    @cached_property
    def _subwords(self) -> ByteLevelBPE | SentencePiece:
        if not self.tokens:
            raise EngineError("This file has no vocabulary, so it takes only token ids. Use a file that has one.")
        for key in _NORMALISERS:
            if self._setting(key):
                raise EngineError(f"This model sets tokenizer.ggml.{key}, which Cutaway lacks. Use another model.")
        if self._is_sentencepiece:
            return SentencePiece(self.tokens, self._list("scores", float, default=0.0), self._types)
        if (kind := self._setting("model")) != "gpt2":
            raise EngineError(
                f"This model's tokenizer is of the kind {str(kind)[:80]!r}. "
                "Use a model with byte-level BPE (gpt2) or SentencePiece (llama)."
            )
        if self._setting("merges") is None:
            raise EngineError("This model's vocabulary lacks its merges. Use another file of it.")
        if not (name := self._setting("pre")):
            logging.getLogger("cutaway").warning(
                "This file doesn't name its pre-tokenizer, so some tokens may be wrong. A newer file of it would."
            )
        return ByteLevelBPE(self.tokens, self._list("merges", str), pre_tokenizer(str(name or "default")))


class TextStream:
    """Decodes tokens as they come. An emoji can span three tokens, so bytes wait until their character is whole."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, id: int) -> str:
        return self._utf8.decode(self._tokenizer.token_bytes(id))

    def flush(self) -> str:
        """At the end: U+FFFD for a character that was never finished, otherwise nothing."""
        return self._utf8.decode(b"", final=True)


def load_tokenizer(name_or_path: str | os.PathLike[str]) -> Tokenizer:
    """The tokenizer of a model, read from its header alone."""
    return Tokenizer(weights.open_gguf(weights.resolve(name_or_path)).metadata)
