"""The inference engine."""

from .errors import EngineError

__all__ = ["EngineError"]
