"""The errors that this package raises for a user's mistake."""


class WeightsError(ValueError):
    """A model that can't be found, fetched, read or converted. The message names the cause and the cure."""


class DownloadError(WeightsError):
    """The model hub can't be reached, or won't give the file."""
