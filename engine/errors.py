"""The error that the engine raises for a user's mistake."""


class EngineError(ValueError):
    """A model, prompt or setting that can't be run. The message names the cause and the cure."""
