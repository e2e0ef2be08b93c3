"""The error that this package raises for a user's mistake."""


class TraceError(ValueError):
    """A trace, shape, machine or request that can't be used. The message names the cause and the cure."""
