"""`register_method`: add a filter or a network from a notebook cell to the registry."""

import inspect
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opengf_lib.errors import InputError, require_known
from opengf_lib.methods import METHODS, Method, get_defaults


def register_method(
    name: str,
    function_or_network_class: Any,
    search_space: Mapping[str, Sequence[Any]] | None = None,
    *,
    label: str = "",
    checkpoint: Path | str | None = None,
) -> None:
    """Add a method to METHODS, so that it is tuned or trained, cached, coloured and ranked like the built-in ones.

    Registering a name again replaces the method. The registration lasts as long as the Python process.

    Parameters
    ----------
    name : str
        The `method` argument of `classify`.
    function_or_network_class : function or class
        A function `(xyz, **parameters)` that returns True for each ground point, or a subclass of `PointNetwork`.
    search_space : dict of sequences, optional
        For a filter: the candidate values of each parameter to tune. Every parameter needs a default.
    label : str
        The name in tables and figures; `name` if empty.
    checkpoint : path, optional
        For a network: its weights, from `save_network`. Without them, notebook 04 trains it.

    Raises
    ------
    InputError
        If the name or label belongs to another method, or `search_space` does not fit the function.
    """
    definition = function_or_network_class
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w +.-]*", name):
        raise InputError(f"name must consist of letters, digits, spaces and _+.-, not {name!r}.")
    label = label or name
    for other_name, other in METHODS.items():
        is_replaced = other_name == name and other.definition is not None
        if not is_replaced and (other_name == name or other.label == label):
            raise InputError(f"The method {other_name} ({other.label}) exists. Choose another name and label.")
    learned = inspect.isclass(definition)
    if not (
        hasattr(definition, "predict_mask") if learned else inspect.isroutine(getattr(definition, "func", definition))
    ):
        raise InputError(f"{name} must be a function or a subclass of PointNetwork, not {definition!r}.")
    if learned and search_space:
        raise InputError(f"search_space tunes a filter, and {name} is a network. Register one class per setting.")
    if checkpoint and not learned:
        raise InputError(f"checkpoint holds a network's weights, and {name} is a filter.")
    space = {}
    for parameter, values in (search_space or {}).items():
        require_known(f"{name} parameter with a default", parameter, get_defaults(definition))
        if isinstance(values, str) or not np.iterable(values) or not len(values):
            raise InputError(f"search_space[{parameter!r}] must be a sequence of values, not {values!r}.")
        space[parameter] = tuple(value.item() if isinstance(value, np.generic) else value for value in values)
    path = Path(checkpoint).resolve() if checkpoint else None
    METHODS[name] = Method(label, "", learned, search_space=space, definition=definition, checkpoint=path)
