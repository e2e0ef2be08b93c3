"""Finding, fetching, converting and reading model files."""

from .errors import DownloadError, WeightsError
from .formats import dequantise
from .gguf_file import GGUFFile, Tensor, open_gguf

__all__ = ["DownloadError", "GGUFFile", "Tensor", "WeightsError", "dequantise", "open_gguf"]
