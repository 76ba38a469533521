"""The corpora by name: `open`, `opengf`, `simulated` or a directory, and the semantic datasets for PointNet."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import pandas as pd
import pyproj

from opengf_lib.cloud import OUTLIER, PointCloud
from opengf_lib.datasets import semantic, simulator
from opengf_lib.datasets.benchmarks import list_opengf_sites, read_isprs
from opengf_lib.datasets.catalog import Entry, describe_points, get_centre, list_files, read_catalog, read_site
from opengf_lib.datasets.directory import list_directory_sites
from opengf_lib.datasets.download import check_reachable, fetch_files
from opengf_lib.datasets.recipe import merge_classes
from opengf_lib.datasets.scenes import SCENES
from opengf_lib.datasets.semantic_benchmarks import BENCHMARKS, list_benchmark_files, read_benchmark_dataset
from opengf_lib.datasets.site import TEST_SPLITS, Site
from opengf_lib.errors import InputError, UnreachableError, require_known
from opengf_lib.io.crs import build_epsg_reference
from opengf_lib.paths import get_cache_directory, get_mirror_directory, hash_file

Windows = Sequence[tuple[str, float]]
CORPORA = ("auto", "open", "opengf", "simulated")
USER_CORPUS = "own"  # the corpus name on figures and tables of a user's survey
PROBE_WINDOW = 1.0  # metres: the smallest window, read to geolocate a site


@dataclass(frozen=True)
class Corpus:
    """Sites by name, with the checksums of their files.

    Parameters
    ----------
    name : str
    sites, supplementary_sites, unseen_sites : dict of Site
    checksums : dict of str
        By file.
    fallback_reason : str
        Why `auto` fell back to simulated data.
    directory : Path, optional
        Where a user's corpus is.
    """

    name: str
    sites: dict[str, Site]
    checksums: dict[str, str]
    fallback_reason: str = ""
    supplementary_sites: dict[str, Site] = field(default_factory=dict)  # not in `sites` or `checksums`
    unseen_sites: dict[str, Site] = field(default_factory=dict)  # likewise
    directory: Path | None = None

    def load_split(self, split: str, window: float = 0, supplementary: bool = False) -> list[PointCloud]:
        """Return the sites of `split` as central squares of `window` metres; 0 is the whole site.

        With `supplementary`, append the split's `supplementary_sites`. `test` holds the sites of every test split.
        Only the open corpus has `unseen` sites, which are not downloaded until their points are used.
        """
        require_known("split", split, ["train", "validation", "test", *TEST_SPLITS, "unseen", "transfer", "isprs"])
        splits = [split, *TEST_SPLITS] if split == "test" else [split]
        sites = self.sites | self.unseen_sites | (self.supplementary_sites if supplementary else {})
        return [site.load(window) for site in sites.values() if site.split in splits]

    def load_example(self, site: str, window: float = 0) -> PointCloud:
        """Return `site`. Other corpora replace an open site by up to 200 m of a validation site, preferably S4."""
        if self.name == "open" or site in self.sites or (self.directory and site not in read_catalog()["sites"]):
            require_known("site", site, self.sites)
            return self.sites[site].load(window)
        fallback = min(self.sites.values(), key=lambda other: (other.split != "validation", other.scene != "S4"))
        return fallback.load(min(window or 200, 200))

    def load_isprs_samples(self, window: float = 0) -> list[PointCloud]:
        """Return the ISPRS samples. `opengf` reads the open corpus's, if reachable; the others have none."""
        if self.name != "opengf":
            return self.load_split("isprs", window)
        samples = [site for site in _list_open_sites() if site.split == "isprs"]
        try:
            fetch_files(file for site in samples for file in site.list_files(window))
        except UnreachableError as error:
            print(f"The ISPRS samples are left out. {error}")
            return []
        return [site.load(window) for site in samples]

    def locate_sites(self) -> pd.DataFrame:
        """Return the longitude and latitude of the centre of each site whose CRS is known."""
        rows = []
        for site in self.sites.values():
            if site.epsg:
                xyz = site.load(PROBE_WINDOW).xyz
                x, y, _ = xyz[0] / build_epsg_reference(site.epsg).compute_scale(xyz)
                crs = pyproj.CRS.from_epsg(site.epsg)  # no datum shift, for which PROJ could download a grid
                transformer = pyproj.Transformer.from_crs(crs, crs.geodetic_crs, always_xy=True)
                rows.append((site.name, site.split, *transformer.transform(x, y)))
        return pd.DataFrame(rows, columns=["site", "split", "longitude", "latitude"])

    def load_test_cases(self, window: float = 0) -> list[PointCloud]:
        """Return Test I, Test II without and with outliers, and Test III; or one cloud per test file of a directory.

        If Test II has no labelled outliers, 0.2% are added with seed 0, and the cloud's name records that.
        """
        if self.directory:
            return self.load_split("test", window)
        test_i, test_ii, test_iii = (
            self.load_split(split, window)[0].with_name(name) for split, name in TEST_SPLITS.items()
        )
        site = next(site for site in self.sites.values() if site.split == "test_ii")
        if site.may_have_outliers and (noise := test_ii.classes == OUTLIER).any():
            return [test_i, test_ii[~noise], test_ii.with_name("Test II with outliers"), test_iii]
        noisy = test_ii.derive(["add_outliers"], simulator.add_outliers)
        return [test_i, test_ii, noisy.with_name("Test II with added outliers"), test_iii]

    def load_test_sites(self, window: float = 0) -> list[PointCloud]:
        """Return each test site once: `load_test_cases` without the case that repeats Test II with outliers."""
        cases = self.load_test_cases(window)
        return cases if self.directory else [*cases[:2], *cases[3:]]


def resolve_corpus_name(name: str) -> str:
    """Return `name` if it is in CORPORA, or else the absolute path of the directory that it names."""
    path = Path(name).expanduser()
    if name not in ("", *CORPORA) and path.is_dir():
        return str(path.absolute())
    try:
        require_known("corpus", name, CORPORA)
    except InputError as error:
        raise InputError(f"{error} A directory is a corpus too, but {path.absolute()} is not one.") from None
    return name


def load_corpus(name: str = "auto", only: Collection[str] | None = None, windows: Windows = ()) -> Corpus:
    """Describe a corpus. The open corpus's files are downloaded when their points are first used.

    Parameters
    ----------
    name
        One of CORPORA, or a directory of labelled files in train/, validation/ and test/, whose corpus is named
        "<directory name> (own)". `auto` is `open`, or `simulated` if files are missing and the host is unreachable.
    only
        Site names to which the open corpus is limited.
    windows
        Pairs of a split or site name and a window in metres, to download now under one progress bar.
        A split excludes its supplementary sites. Without any, `auto` probes the host with the smallest missing file.

    Raises
    ------
    InputError
        If a name is unknown, or files are missing or cannot be downloaded.
    """
    name = resolve_corpus_name(name)
    if name not in CORPORA:
        directory = Path(name)
        sites = list_directory_sites(directory)
        name = f"{directory.resolve().name} ({USER_CORPUS})"
        return Corpus(name, {site.name: site for site in sites}, _collect_checksums(sites), directory=directory)
    if name == "simulated":
        return Corpus(name, {site.name: site for site in _list_simulated_sites()}, {})
    if name == "opengf":
        sites = list_opengf_sites((get_mirror_directory() or get_cache_directory()) / "opengf")
        checksums = {f"{site.name}/{site.path.name}": hash_file(site.path) for site in sites if site.path}
        return Corpus(name, {site.name: site for site in sites}, checksums)
    sites = _list_open_sites()
    for site_name in {*(only or ()), *(selector for selector, _ in windows)} - {site.split for site in sites}:
        require_known("site", site_name, [site.name for site in sites])
    sites = [site for site in sites if only is None or site.name in only]
    supplementary_sites = {site.name: site for site in sites if site.supplementary}
    unseen_sites = {site.name: site for site in sites if site.split == "unseen"}
    files = [
        file
        for selector, size in windows
        for site in sites
        if selector == site.name or (selector == site.split and not site.supplementary)
        for file in site.list_files(size)
    ]
    sites = [site for site in sites if site.name not in supplementary_sites | unseen_sites]
    try:
        if name == "auto" and not windows:
            check_reachable(file for site in sites for file in site.list_files(PROBE_WINDOW))
        fetch_files(files)
    except UnreachableError as error:
        if name != "auto":
            raise
        return replace(load_corpus("simulated"), fallback_reason=str(error))
    main_sites = {site.name: site for site in sites}
    return Corpus("open", main_sites, _collect_checksums(sites), "", supplementary_sites, unseen_sites)


def require_dataset(name: str) -> None:
    """Raise InputError unless `name` is a semantic dataset."""
    require_known("dataset", name, [*read_catalog()["areas"], *BENCHMARKS])


def load_semantic_corpus(datasets: Sequence[str], name: str = "auto", windows: Windows = ()) -> Corpus:
    """Return the source of `datasets`: the user's downloads, or the corpus `name` limited to their sites.

    Parameters
    ----------
    datasets : sequence of str
    name, windows
        As in `opengf_lib.datasets.corpus.load_corpus`.
    """
    for dataset in datasets:
        require_dataset(dataset)
    official = [dataset for dataset in dict.fromkeys(datasets) if dataset in BENCHMARKS]
    areas = set(datasets) - BENCHMARKS.keys()
    checksums = {
        f"{dataset}/{path.name}": hash_file(path)
        for dataset in official
        for paths in list_benchmark_files(dataset).values()
        for path in paths
    }
    if not areas:
        return Corpus(" + ".join(official), {}, checksums)
    # Areas come from the open corpus if combined with real data, and for corpora that have only two classes.
    if official or resolve_corpus_name(name) not in ("auto", "simulated"):
        name = "open"
    corpus = load_corpus(name, semantic.list_dataset_sites(areas), windows)
    return replace(corpus, name=" + ".join([*official, corpus.name]), checksums=checksums | corpus.checksums)


def load_dataset(name: str, corpus: Corpus) -> semantic.Dataset:
    """Load one of the datasets that were passed to `load_semantic_corpus`."""
    if name in BENCHMARKS:
        return read_benchmark_dataset(name)
    return semantic.simulate_dataset(name) if corpus.name == "simulated" else semantic.load_open_dataset(name)


def read_producer_tiles(name: str) -> PointCloud:
    """Read a catalog site with its producer's classes, converted to metres by the catalog's CRS.

    Parameters
    ----------
    name : str, a site in data/catalog.yaml
    """
    return read_site(name, read_catalog()["sites"][name])


def _collect_checksums(sites: list[Site]) -> dict[str, str]:
    return {f"{site.name}/{file}": sha256 for site in sites for file, sha256 in (site.source or {})["files"].items()}


def _list_open_sites() -> list[Site]:
    catalog = read_catalog()
    sites = [
        _describe_site(name, entry, catalog["producers"][entry["producer"]]) for name, entry in catalog["sites"].items()
    ]
    return sites + [_describe_sample(file, catalog["isprs"]["credit"]) for file in catalog["isprs"]["files"]]


def _describe_site(name: str, entry: Entry, producer: Entry) -> Site:
    def read_window(window: float) -> PointCloud:
        cloud = merge_classes(read_site(name, entry, window), entry["drop"], entry["outliers"], water=())
        return cloud.crop_window(window, get_centre(entry))

    return Site(
        name,
        entry["split"],
        entry["scene"],
        producer["credit"],
        read_window,
        list_files=partial(list_files, name, entry),
        epsg=entry["epsg"],
        country=producer["country"],
        source=describe_points(entry),
        may_have_outliers=bool(entry["outliers"]),
        supplementary=entry.get("supplementary", False),
        thinned_ground=entry.get("thinned_ground", False),
        description=entry["description"],
    )


def _describe_sample(file: Entry, credit: str) -> Site:
    list_sample = partial(list_files, "isprs", {"files": [file]})

    def read_window(window: float) -> PointCloud:
        return read_isprs(fetch_files(list_sample())[0]).crop_window(window)

    source = {"files": {file["name"]: file["sha256"]}}
    return Site(Path(file["name"]).stem, "isprs", "", credit, read_window, list_files=list_sample, source=source)


def _list_simulated_sites() -> list[Site]:
    specs = [("train", scene, 300) for scene in SCENES] + [("validation", scene, 200) for scene in SCENES]
    specs += [("test_i", "S5", 500), ("test_ii", "S1", 500), ("test_iii", "S9", 500)]

    def read_window(scene: str, size: float, seed: int, window: float) -> PointCloud:
        return simulator.simulate(scene, size, seed=seed).crop_window(window)

    return [
        Site(f"sim_{split}_{scene}", split, scene, "simulated", partial(read_window, scene, size, seed))
        for seed, (split, scene, size) in enumerate(specs)
    ]
