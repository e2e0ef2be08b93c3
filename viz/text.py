"""Numbers and untrusted text, made fit to show."""

import re

# Control characters but newline and tab, the marks that reorder text, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text that can't command a terminal: control characters are spelt out."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def token_label(piece: str) -> str:
    """A token's text on one line, with its white space visible."""
    return printable(piece).replace(" ", "·").replace("\n", "\\n").replace("\t", "\\t") or "∅"


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def quantity(value: float, unit: str) -> str:
    """With a decimal prefix, as in "143 MB" or "2.1 GFLOP/s"."""
    for prefix in ("", "k", "M", "G", "T", "P"):
        if not abs(value) >= 999.5:
            return f"{_three_digits(value)} {prefix}{unit}".rstrip()
        value /= 1000
    return f"{_three_digits(value)} E{unit}"


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if not abs(seconds) < 0.9995 * size:
            return f"{_three_digits(seconds / size)} {unit}"
    return f"{_three_digits(seconds * 1e6)} µs"
