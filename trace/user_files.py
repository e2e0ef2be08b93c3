"""What the machine and model catalogues share: where their files are, and reading a table with clear complaints."""

import difflib
import math
import os
import tomllib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from .errors import TraceError
from .files import decode_text

DATA = Path(__file__).with_name("data")
VERSION = 1  # of machine and model files
_LARGEST_FILE = 2**20


def config_dir() -> Path:
    """The folder whose `machines` and `models` folders hold the user's own. CUTAWAY_CONFIG overrides it."""
    if chosen := os.environ.get("CUTAWAY_CONFIG"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_config_path("cutaway", appauthor=False)


def user_files(folder: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted((config_dir() / folder).glob("[!.]*.[tT][oO][mM][lL]"))}


def match_id(text: str, ids: Iterable[str]) -> str | None:
    """The id that `text` spells, whatever its case, spaces and punctuation."""
    ids = list(ids)
    return text if text in ids else next((each for each in ids if _bare(each) == _bare(text) != ""), None)


def suggestion(text: str, ids: Iterable[str]) -> str:
    """ "Did you mean ...? ", or nothing when no id is close."""
    by_bare = {_bare(each): each for each in ids}
    wanted = _bare(text)
    near = [each for each in by_bare if len(wanted) > 1 and wanted in each]
    near += difflib.get_close_matches(wanted, by_bare, n=3, cutoff=0.55)
    return f"Did you mean {' or '.join(by_bare[each] for each in list(dict.fromkeys(near))[:3])}? " if near else ""


def _bare(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise TraceError(f"Can't read {path}: {error.strerror}.") from error
    if len(data) > _LARGEST_FILE:
        raise TraceError(f"{path} is too large to be a description of a machine or a model: the limit is 1 MB.")
    return decode_text(data, str(path))


class Fields:
    """A table of settings. Every complaint names the file and the field."""

    def __init__(self, values: Mapping[str, Any], where: str, prefix: str = "") -> None:
        self.values, self.where, self.prefix = values, where, prefix

    @classmethod
    def from_toml(cls, path: Path) -> "Fields":
        text = read_text(path)
        try:
            fields = cls(tomllib.loads(text), str(path))
        except (ValueError, RecursionError) as error:
            raise TraceError(f"{path} is not valid TOML: {error}.") from error
        if (version := fields.count("version", VERSION)) > VERSION:
            raise TraceError(f"{path} has version {version}, and this Cutaway reads up to {VERSION}. Upgrade Cutaway.")
        return fields

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def fault(self, key: str, complaint: str) -> TraceError:
        return TraceError(f"{self.where}: `{self.prefix}{key}` {complaint}.")

    def allow_only(self, known: Collection[str]) -> None:
        for key in self.values:
            if key not in known:
                hint = suggestion(key, known)
                raise self.fault(key, f"is not a field. {hint}The fields are {', '.join(known)}")

    def _get(self, key: str, default: Any, kinds: tuple[type, ...], described: str) -> Any:
        if key not in self:
            if default is None:
                raise self.fault(key, f"is missing; give {described}")
            return default
        if type(self.values[key]) not in kinds:
            raise self.fault(key, f"must be {described}, not {self.values[key]!r}")
        return self.values[key]

    def number(self, key: str, default: float | None = None, *, least: float = 1e-6, most: float = 1e9) -> float:
        value = self._get(key, default, (int, float), "a number")
        if key in self and not (least <= value <= most and math.isfinite(value)):
            raise self.fault(key, f"must be between {least:g} and {most:g}, not {value}")
        return float(value)

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**24) -> int:
        value = self._get(key, default, (int,), "a whole number")
        if key in self and not least <= value <= most:
            raise self.fault(key, f"must be between {least} and {most:,}, not {value}")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        return self._get(key, default, (bool,), "true or false")

    def text(self, key: str, default: str | None = None, *, choices: Collection[str] = ()) -> str:
        value = self._get(key, default, (str,), f"one of {', '.join(choices)}" if choices else "text in quotes")
        if key not in self or not choices:
            return value
        if (choice := match_id(value, choices)) is None:
            raise self.fault(key, f"must be one of {', '.join(choices)}, not {value!r}")
        return choice

    def items(self, key: str, kind: type) -> list[Any]:
        described = f"a list of {'tables' if kind is dict else 'texts' if kind is str else 'whole numbers'}"
        values = self._get(key, [], (list,), described)
        if any(type(value) is not kind for value in values):
            raise self.fault(key, f"must be {described}")
        return values

    def table(self, key: str) -> "Fields":
        return Fields(self._get(key, {}, (dict,), "a table"), self.where, f"{self.prefix}{key}.")
