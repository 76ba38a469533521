"""The point cloud type that the datasets, the training loop and the plots share."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

# OpenGF's classes (Qin 2023, Table 2).
OUTLIER, NON_GROUND, GROUND = 0, 1, 2
Centre = tuple[float, float] | np.ndarray | None


@dataclass(frozen=True, eq=False)
class PointCloud:
    """Points in metres, with optional labels and attributes.

    The arrays are read-only, since results are cached by their checksum. A writable argument is copied.

    Attributes
    ----------
    xyz : (n, 3) float64
        Easting, northing and height.
    labels : (n,) uint8, optional
        The data producer's classes or, after the recipe, OUTLIER, NON_GROUND and GROUND.
    attributes : dict of arrays
        Other per-point values, such as intensity.
    name : str
        The label in tables and figures.
    """

    xyz: np.ndarray
    labels: np.ndarray | None = None
    attributes: dict[str, np.ndarray] = field(default_factory=dict)
    name: str = ""

    def __post_init__(self) -> None:
        vars(self).update(
            xyz=_to_read_only(self.xyz, np.float64),
            labels=None if self.labels is None else _to_read_only(self.labels),
            attributes={name: _to_read_only(values) for name, values in self.attributes.items()},
        )
        if self.xyz.ndim != 2 or self.xyz.shape[1] != 3:
            raise ValueError(f"xyz must have shape (n, 3), not {self.xyz.shape}.")
        for name, values in {"labels": self.labels, **self.attributes}.items():
            if values is not None and len(values) != len(self):
                raise ValueError(f"{name} has {len(values)} rows for {len(self)} points.")

    def __len__(self) -> int:
        return len(self.xyz)

    def __repr__(self) -> str:
        return f"PointCloud({self.name!r}, {len(self):,} points)"

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        # Unpickled arrays are writable, and a Dask worker cannot load a deferred cloud.
        return PointCloud, (self.xyz, self.labels, self.attributes, self.name)

    def __getitem__(self, indices: np.ndarray | slice) -> "PointCloud":
        labels = None if self.labels is None else _set_read_only(self.labels[indices])
        attributes = {name: _set_read_only(values[indices]) for name, values in self.attributes.items()}
        return PointCloud(_set_read_only(self.xyz[indices]), labels, attributes, self.name)

    @property
    def classes(self) -> np.ndarray:
        """The labels. Raises ValueError if the cloud is unlabelled."""
        if self.labels is None:
            raise ValueError(f"{self!r} has no labels.")
        return self.labels

    @property
    def ground(self) -> np.ndarray:
        """True where the label is ground. Outliers count as non-ground, as in Qin 2023."""
        return self.classes == GROUND

    @cached_property
    def fingerprint(self) -> str:
        """The SHA-256 of the coordinates and labels, used in cache keys."""
        digest = hashlib.sha256(self.xyz.data)
        if self.labels is not None:
            digest.update(self.labels.astype(np.uint8).data)
        return digest.hexdigest()

    @cached_property
    def identity(self) -> str:
        """The checksum that identifies the cloud in stored results. A deferred cloud hashes its recipe."""
        if "_recipe" not in vars(self):
            return self.fingerprint
        text = json.dumps(vars(self)["_recipe"], sort_keys=True, default=lambda cloud: cloud.identity)
        return hashlib.sha256(text.encode()).hexdigest()

    def derive(self, recipe: list[Any], transform: Callable[["PointCloud"], "PointCloud"]) -> "PointCloud":
        """Return `transform(self)`, deferred if this cloud is. `recipe` names the transform and its arguments."""
        if "_recipe" not in vars(self):
            return transform(self)
        return defer_cloud(self.name, [self, *recipe], lambda: transform(self))

    def with_name(self, name: str) -> "PointCloud":
        """Return the same points with another `name`."""
        if "_recipe" not in vars(self):
            return replace(self, name=name)
        return defer_cloud(name, vars(self)["_recipe"], vars(self)["_load"])

    def find_centre(self) -> np.ndarray:
        """Return x and y of the point nearest to the centre of the bounding box."""
        x, y, _ = self.xyz.T
        return self.xyz[np.hypot(x - (x.min() + x.max()) / 2, y - (y.min() + y.max()) / 2).argmin(), :2]

    def compute_window_mask(self, size: float, centre: Centre = None) -> np.ndarray:
        """Return True for the points that `crop_window` selects."""
        x, y = self.find_centre() if centre is None else centre
        return (abs(self.xyz[:, 0] - x) <= size / 2) & (abs(self.xyz[:, 1] - y) <= size / 2)

    def crop_window(self, size: float, centre: Centre = None) -> "PointCloud":
        """Return the points in a square window.

        Parameters
        ----------
        size : side in metres; 0 selects all points.
        centre : x and y in metres. The default, `find_centre()`, is a point, so the window is never empty.
        """
        if not size:
            return self
        recipe = ["window", float(size), None if centre is None else list(centre)]
        return self.derive(recipe, lambda cloud: cloud[cloud.compute_window_mask(size, centre)])


class _DeferredCloud(PointCloud):
    """Loads its arrays on first access. `dataclasses.replace` sets them, which yields a non-deferred cloud."""

    _load: Callable[[], PointCloud]
    xyz: Any = cached_property(lambda self: self._load().xyz)
    labels: Any = cached_property(lambda self: self._load().labels)
    attributes: Any = cached_property(lambda self: self._load().attributes)


def defer_cloud(name: str, recipe: Any, load: Callable[[], PointCloud]) -> PointCloud:
    """Return a cloud that calls `load` when its points are first used.

    `recipe` holds the JSON values and clouds that determine the points. It gives an `identity` that needs no
    download, and that does not depend on the last digits of a processor's arithmetic.
    """
    cloud = object.__new__(_DeferredCloud)
    vars(cloud).update(name=name, _recipe=recipe, _load=cache(load))
    return cloud


def _to_read_only(values: Any, dtype: Any = None) -> np.ndarray:
    is_writable = not isinstance(values, np.ndarray) or values.flags.writeable
    return _set_read_only(np.array(values, dtype, order="C", copy=is_writable or None))


def _set_read_only(array: np.ndarray) -> np.ndarray:
    """Mark an array that no caller references as read-only, so that `PointCloud` does not copy it."""
    array.flags.writeable = False
    return array


def concatenate_clouds(clouds: list[PointCloud]) -> PointCloud:
    """Concatenate labelled clouds, keeping the first one's name and the attributes common to all."""
    common_names = [name for name in clouds[0].attributes if all(name in cloud.attributes for cloud in clouds)]
    return PointCloud(
        _set_read_only(np.concatenate([cloud.xyz for cloud in clouds])),
        _set_read_only(np.concatenate([cloud.classes for cloud in clouds])),
        {name: _set_read_only(np.concatenate([cloud.attributes[name] for cloud in clouds])) for name in common_names},
        clouds[0].name,
    )
