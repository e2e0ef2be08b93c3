"""Parsing the header of one GGUF file.

    "GGUF" | version | tensor count | key count | keys and values | tensor table | padding | tensor data

Numbers are little-endian, and a string is its length followed by its UTF-8. A file comes from a stranger, so every
length is checked against the bytes that remain before anything is allocated for it.
"""

import mmap
import struct
from typing import Any, NamedTuple

import numpy as np

from .errors import WeightsError

MAGIC = b"GGUF"
CURE = "Delete it and download it again."

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MOST_DIMENSIONS = 4
# A damaged count in a large file could otherwise fill the memory. docs/limits.md lists these.
LONGEST_HEADER = 2**27
_MOST_KEYS = _MOST_TENSORS = 2**16
_MOST_ITEMS = 2**22  # in all of a header's arrays together; Qwen's vocabulary and merges are a ninth of this
_MOST_NESTING = 8

_OTHER_FILES = {
    (b"version https://git-lfs",): "a Git LFS pointer. Run `git lfs pull`, or download the file itself",
    (b"<!doctype", b"<html", b"<?xml"): "a web page. Download the file itself: its link has /resolve/, not /blob/",
    (b"tjgg", b"lmgg", b"fmgg"): "a model in the old GGML format. Download a GGUF version of it",
    (b"\x1f\x8b", b"\xfd7zxz", b"\x28\xb5\x2f\xfd"): "a compressed file. Unpack it first",
    (b"entry not found", b"invalid username", b"access to model", b'{"error"'): "a server's refusal. Check the link",
    (b"pk\x03\x04",): "a zip archive, perhaps a PyTorch checkpoint. Download a GGUF version of the model",
}


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in numpy's order; the file lists the fastest axis first
    type_id: int
    start: int  # from the start of the file


def describe_other_file(start: bytes) -> str:
    """What a file that lacks the magic number seems to be, and what to do about it."""
    if not start:
        return f"it is empty. {CURE}"
    for prefixes, description in _OTHER_FILES.items():
        if start.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith(prefixes):
            return f"it is not a GGUF file but {description}."
    if start[8:10] == b'{"':
        return "it is not a GGUF file but safetensors. Run `cutaway convert` on its folder."
    return "it is not a GGUF file. `cutaway models` lists models that can be downloaded."


class _Reader:
    def __init__(self, buffer: mmap.mmap) -> None:
        self.buffer = buffer
        self.position = len(MAGIC)
        self.items = 0

    def expect(self, count: int, item_bytes: int) -> None:
        if count * item_bytes > len(self.buffer) - self.position:
            raise WeightsError(f"it is truncated or damaged: its header runs past the end of the file. {CURE}")
        _check_limit(self.position + count * item_bytes, LONGEST_HEADER, "bytes")

    def scalar(self, code: str) -> Any:
        size = struct.calcsize("<" + code)
        self.expect(1, size)
        self.position += size
        return struct.unpack_from("<" + code, self.buffer, self.position - size)[0]

    def string(self) -> str:
        length = self.scalar("Q")
        self.expect(length, 1)
        self.position += length
        return self.buffer[self.position - length : self.position].decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        """`string`, many times over. A vocabulary has 300,000 of them, so this loop is most of opening a file."""
        buffer, position, read_length = self.buffer, self.position, struct.Struct("<Q").unpack_from
        # One check covers both a string's end and the next one's length field.
        limit = min(len(buffer) - 8, LONGEST_HEADER)
        strings = []
        for _ in range(count):
            if position > limit or (end := position + 8 + read_length(buffer, position)[0]) > limit:
                break
            strings.append(buffer[position + 8 : end].decode("utf-8", "replace"))
            position = end
        self.position = position
        return strings + [self.string() for _ in range(count - len(strings))]

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _SCALARS:
            return self.scalar(_SCALARS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            raise WeightsError(f"it is damaged: its header holds a value of an unknown type. {CURE}")
        _check_limit(depth + 1, _MOST_NESTING, "arrays nested in each other")
        item_kind, count = self.scalar("I"), self.scalar("Q")
        item = np.dtype("<" + _SCALARS.get(item_kind, "Q"))  # anything else begins with a length
        self.expect(count, item.itemsize)
        self.items += count * (32 if item_kind == _ARRAY else 1)  # an array takes that much longer to read
        _check_limit(self.items, _MOST_ITEMS, "items in its arrays")
        if item_kind in _SCALARS:
            start, self.position = self.position, self.position + count * item.itemsize
            return np.frombuffer(self.buffer[start : self.position], item).tolist()
        if item_kind == _STRING:
            return self.strings(count)
        return [self.value(item_kind, depth + 1) for _ in range(count)]

    def tensor_entry(self) -> TensorEntry:
        name, dimensions = self.string(), self.scalar("I")
        _check_limit(len(name), 1024, "characters in a tensor's name")
        if dimensions > _MOST_DIMENSIONS:
            raise WeightsError(f"it is damaged: a tensor has {dimensions:,} dimensions. {CURE}")
        shape = tuple(self.scalar("Q") for _ in range(dimensions))[::-1] or (1,)
        return TensorEntry(name, shape, type_id=self.scalar("I"), start=self.scalar("Q"))


def _check_limit(count: int, most: int, what: str) -> None:
    if count > most:
        raise WeightsError(f"its header has over {most:,} {what}, which is the limit, so it is likely damaged. {CURE}")


def _check_version(version: int) -> None:
    if version and not version & 0xFFFF:
        raise WeightsError("it is a big-endian GGUF file. Download the ordinary, little-endian one.")
    if version == 1:
        raise WeightsError("it is GGUF version 1, which is obsolete. Download a newer file of this model.")
    if version not in (2, 3):
        raise WeightsError(f"it is GGUF version {version}, and Cutaway reads 2 and 3. Upgrade, or use another file.")


def read_header(buffer: mmap.mmap) -> tuple[dict[str, Any], list[TensorEntry]]:
    """The metadata and the tensor table of a file that starts with the magic number."""
    reader = _Reader(buffer)
    _check_version(reader.scalar("I"))
    tensor_count, key_count = reader.scalar("Q"), reader.scalar("Q")

    metadata = {}
    reader.expect(key_count, 13)  # the smallest: an empty key, a type and one byte
    _check_limit(key_count, _MOST_KEYS, "keys")
    for _ in range(key_count):
        key = reader.string()
        if key in metadata:
            raise WeightsError(f"it is damaged: the key {key[:80]!r} appears twice. {CURE}")
        metadata[key] = reader.value(reader.scalar("I"))

    reader.expect(tensor_count, 24)
    _check_limit(tensor_count, _MOST_TENSORS, "tensors")
    entries = [reader.tensor_entry() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or (alignment % 8 and alignment not in (1, 2, 4)):
        raise WeightsError(f"it is damaged: general.alignment is not a multiple of 8. {CURE}")
    if stray := next((entry for entry in entries if entry.start % alignment), None):
        raise WeightsError(f"it is damaged: tensor {stray.name} doesn't start on a multiple of {alignment}. {CURE}")
    data_start = -(-reader.position // alignment) * alignment
    return metadata, [entry._replace(start=data_start + entry.start) for entry in entries]
