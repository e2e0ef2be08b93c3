"""Finding, fetching, converting and reading model files."""

from .anatomy import weight_anatomy
from .catalogue import DEFAULT_MODEL
from .errors import DownloadError, WeightsError
from .formats import dequantise
from .gguf_file import GGUFFile, Tensor, open_gguf
from .store import cache_dir, convert, resolve

__all__ = [
    "DEFAULT_MODEL",
    "DownloadError",
    "GGUFFile",
    "Tensor",
    "WeightsError",
    "cache_dir",
    "convert",
    "dequantise",
    "open_gguf",
    "resolve",
    "weight_anatomy",
]
