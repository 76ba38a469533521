"""One labelled site of a corpus, described before its points are read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from opengf_lib.cache import Key, ResultCache
from opengf_lib.cloud import PointCloud, defer_cloud
from opengf_lib.datasets.download import RemoteFile
from opengf_lib.datasets.scenes import SCENES
from opengf_lib.geometry.ordering import order_by_position
from opengf_lib.stored import Result

TEST_SPLITS = {"test_i": "Test I", "test_ii": "Test II", "test_iii": "Test III"}


@dataclass(frozen=True)
class Site:
    """A site's description, and how to get its files and points. A `window` is in metres, and 0 is the whole site."""

    name: str
    split: str  # train, validation, one of TEST_SPLITS, test (in a user's directory), unseen, transfer or isprs
    scene: str  # S1 to S9, or empty
    credit: str
    read: Callable[[float], PointCloud]  # the central window, with OpenGF's three classes
    path: Path | None = None  # the file of a site in the user's own dataset
    list_files: Callable[[float], list[RemoteFile]] = lambda window: []  # those that `read` fetches for a window
    epsg: int | None = None
    country: str = ""
    source: dict[str, Any] | None = None  # the catalog fields or file checksum that determine its points
    may_have_outliers: bool = True
    supplementary: bool = False  # extra training or validation data that the study does not use
    thinned_ground: bool = False  # the majority of true ground returns are labelled non-ground
    description: str = ""

    @property
    def region(self) -> str:
        """The grouping key of transfer experiments: the country or, if that is unknown, the terrain type."""
        return self.country or (SCENES[self.scene].terrain if self.scene else "")

    def load(self, window: float = 0) -> PointCloud:
        """Return the central square of `window` metres, in an order that does not depend on the source.

        A site with a `source` is downloaded and read when its points are first used, and is cached.
        """
        if self.source is None:
            return self._read_sorted(window)
        config = {"source": self.source, "window": float(window)}
        return defer_cloud(self.name, config, partial(self._load_cached, config))

    def _load_cached(self, config: dict[str, Any]) -> PointCloud:
        def compute_arrays() -> Result:
            cloud = self._read_sorted(config["window"])
            return Result([], {"xyz": cloud.xyz, "labels": cloud.classes})

        arrays = ResultCache().get(Key("sites", config, ["opengf_lib.datasets.corpus"]), compute_arrays).arrays
        return PointCloud(arrays["xyz"], arrays["labels"])

    def _read_sorted(self, window: float) -> PointCloud:
        cloud = self.read(window)
        return cloud[order_by_position(cloud.xyz, cloud.classes)[0]].with_name(self.name)
