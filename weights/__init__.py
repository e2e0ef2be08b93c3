"""Finding, fetching, converting and reading model files."""

from .errors import WeightsError

__all__ = ["WeightsError"]
