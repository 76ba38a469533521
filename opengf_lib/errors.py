"""User-facing exceptions and argument validation."""

import difflib
import math
from collections.abc import Iterable
from configparser import ConfigParser
from contextlib import suppress
from numbers import Integral, Real


class InputError(ValueError):
    """A file, name or parameter is invalid. The commands print the message without a traceback."""


class DownloadError(InputError):
    """A file could not be downloaded."""


class UnreachableError(DownloadError):
    """The connection to the host failed."""


def require_known(kind: str, name: str, known: Iterable[str]) -> None:
    """Raise InputError, suggesting the closest match, unless `name` is in `known`."""
    names = sorted(known)
    if name not in names:
        closest = difflib.get_close_matches(str(name).lower(), names, n=1)
        hint = f" Did you mean '{closest[0]}'?" if closest else ""
        raise InputError(f"Unknown {kind} '{name}'.{hint} Choose from: {', '.join(names)}.")


def require_between(low: float, high: float, /, *, integer: bool = False, **values: object) -> None:
    """Raise InputError unless each keyword argument is a finite number in [`low`, `high`]."""
    for name, value in values.items():
        is_number = isinstance(value, Integral if integer else Real) and not isinstance(value, bool)
        if not (is_number and math.isfinite(value) and low <= value <= high):  # type: ignore[arg-type, operator]
            span = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            kind = "whole number" if integer else "number"
            raise InputError(f"{name} must be a {kind} {span}, not {value!r}.")


def parse_scalar(text: str) -> bool | int | float | str:
    """Parse `text` as an int, float or boolean. Return it unchanged if it is none of these."""
    for convert in (int, float):
        with suppress(ValueError):
            return convert(text)
    return ConfigParser.BOOLEAN_STATES.get(text.strip().lower(), text)


def require_boolean(**values: object) -> None:
    """Raise InputError unless each keyword argument is a boolean."""
    for name, value in values.items():
        if value not in (True, False):
            raise InputError(f"{name} must be true or false, not {value!r}.")
