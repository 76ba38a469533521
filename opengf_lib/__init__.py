"""Ground filtering of airborne lidar: the library under the OpenGF study. __init__.pyi lists the public API."""

import lazy_loader

from opengf_lib import paths  # noqa: F401  # records the time of import before any other module loads

__version__ = "0.10.0"

# Each name is imported on first use, so that `opengf --help` loads neither NumPy nor numba.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
