"""The spatial reference of a point file: its coordinate reference system (CRS) and its units."""

import re
from dataclasses import dataclass, replace
from functools import cache

import laspy
import numpy as np
import pyproj
from laspy.vlrs.known import GeoKeyDirectoryVlr, WktCoordinateSystemVlr
from pyproj.exceptions import CRSError, ProjError

from opengf_lib.errors import InputError, require_known

UNITS = {"m": 1.0, "ft": 0.3048, "us-ft": 1200 / 3937}

# GeoTIFF keys, as LAS 1.0 to 1.3 store a coordinate system.
MODEL_TYPE, GEOGRAPHIC_CRS, PROJECTED_CRS, VERTICAL_CRS = 1024, 2048, 3072, 4096
LINEAR_UNIT, VERTICAL_UNIT = 3076, 4099
GEOGRAPHIC_MODEL = 2
WGS84 = pyproj.Geod(ellps="WGS84")
MAX_SCALE_ERROR = 0.02  # national grids, UTM and state planes stay within this, and are not rescaled
NO_UNIT_WARNING = "no horizontal unit in the file; assuming metres (give --units if they are feet)"


@dataclass(frozen=True)
class SpatialReference:
    """A CRS and its metres per horizontal and vertical unit. `horizontal` is None for degrees."""

    crs: pyproj.CRS | None = None
    horizontal: float | None = 1.0
    vertical: float = 1.0
    warnings: tuple[str, ...] = ()  # assumed or overridden units, to be logged

    def __str__(self) -> str:
        name = self.crs.name if self.crs else "no CRS"
        if self.crs and (code := self.crs.to_epsg()):
            name += f", EPSG:{code}"
        return f"{name}; x and y in {get_unit_name(self.horizontal)}, z in {get_unit_name(self.vertical)}"

    @property
    def vertical_crs(self) -> pyproj.CRS | None:
        """The CRS that defines z, if its datum is known: the vertical part, or a 3D CRS with ellipsoidal heights."""
        if not self.crs or len(self.crs.axis_info) < 3:
            return None
        crs = self.crs.sub_crs_list[-1] if self.crs.is_compound else self.crs
        return None if crs.datum and crs.datum.name.lower() == "unknown" else crs

    def override_z_units(self, z_units: str | None) -> SpatialReference:
        """Return a copy with heights in `z_units`, or this reference if it is None."""
        if z_units is None:
            return self
        require_known("z_units", z_units, UNITS)
        if self.vertical_crs or (self.crs and self.crs.is_projected):
            crs = _set_axis_units(self.crs, self.horizontal, UNITS[z_units])
            return replace(self, crs=crs, vertical=UNITS[z_units])
        return _build_local_reference(self.crs and self.crs.to_2d(), self.horizontal, UNITS[z_units], self.warnings)

    def compute_scale(self, xyz: np.ndarray) -> np.ndarray:
        """Return the ground metres per unit along x, y and z, at the median of `xyz`. It is negative for depths."""
        centre = np.median(xyz, axis=0) if len(xyz) else np.zeros(3)
        is_on_ellipsoid = abs(centre[2]) > 2e4 and 6.35e6 < np.linalg.norm(centre) < 6.39e6
        if self.crs.is_geocentric if self.crs else is_on_ellipsoid:
            raise InputError(f"The coordinates ({self}) are geocentric, so z is no height. Project them to a map CRS.")
        axes = self.crs.axis_info if self.crs else []
        vertical = -self.vertical if any(axis.direction == "down" for axis in axes) else self.vertical
        if NO_UNIT_WARNING in self.warnings and _is_probably_degrees(xyz):
            raise InputError(
                "The file has no unit, and x and y look like degrees. Give it a CRS or, in text, the column names "
                "longitude and latitude. If they are not degrees, give --units m, ft or us-ft."
            )
        if self.horizontal is not None:
            factors = _compute_ground_factors(self.crs, *centre[:2]) if self.crs and len(xyz) else np.ones(2)
            return np.array([*self.horizontal * factors, vertical])
        degrees = np.degrees(axes[0].unit_conversion_factor).round(9) if axes else 1.0  # 0.9 for grads
        if (abs(xyz[:, :2]) * degrees > [360, 90]).any():
            raise InputError("The file says degrees, but its coordinates are not. Give --units m, ft or us-ft.")
        latitude = np.radians(centre[1] * degrees)
        w_squared = 1 - WGS84.es * np.sin(latitude) ** 2
        parallel_radius = WGS84.a * (np.cos(latitude) / w_squared**0.5)
        meridian_radius = WGS84.a * ((1 - WGS84.es) / w_squared**1.5)
        return np.array([np.radians(parallel_radius) * degrees, np.radians(meridian_radius) * degrees, vertical])

    def is_compatible(self, other: SpatialReference) -> bool:
        """Return whether coordinates in the two references can be combined. A missing CRS matches any other."""
        lengths = [self.horizontal or 0, self.vertical], [other.horizontal or 0, other.vertical]
        if not np.allclose(*lengths, rtol=1e-7, atol=0):
            return False
        pairs = [(self.vertical_crs, other.vertical_crs)]
        if self.crs and other.crs:
            pairs.append((self.crs.to_2d(), other.crs.to_2d()))
        return all(first.equals(second, ignore_axis_order=True) for first, second in pairs if first and second)


def _compute_ground_factors(crs: pyproj.CRS, x: float, y: float) -> np.ndarray:
    """Return the ground length of one map metre along x and y at (`x`, `y`); ones within MAX_SCALE_ERROR."""
    try:
        projection = pyproj.Proj(horizontal_crs := crs.to_2d())
    except ProjError:  # a local plane, or a projection that PROJ does not implement
        return np.ones(2)
    longitude, latitude = projection([x, x + 1, x], [y, y, y + 1], inverse=True)
    area = horizontal_crs.area_of_use
    if area and not area.south - 5 < latitude[0] < area.north + 5:  # site coordinates under a nominal CRS
        return np.ones(2)
    azimuths, _, lengths = WGS84.inv([longitude[0]] * 2, [latitude[0]] * 2, longitude[1:], latitude[1:])
    if abs(np.cos(np.radians(azimuths[0] - azimuths[1]))) > 0.2:
        raise InputError(f"{crs.name} shears the ground at x={x:.0f}, y={y:.0f}. Project the points to UTM.")
    factors = np.array(lengths) / horizontal_crs.axis_info[0].unit_conversion_factor
    return factors.round(4) if abs(factors - 1).max() > MAX_SCALE_ERROR else np.ones(2)


def build_epsg_reference(code: int) -> SpatialReference:
    """Return the spatial reference of a projected EPSG code, with heights in the same unit."""
    crs = pyproj.CRS.from_epsg(code)
    return SpatialReference(crs, crs.axis_info[0].unit_conversion_factor, crs.axis_info[0].unit_conversion_factor)


def build_metric_crs(code: int) -> pyproj.CRS | None:
    """Return the CRS of a projected EPSG `code`, with its axis units set to metres.

    Parameters
    ----------
    code : int
    """
    return _set_axis_units(pyproj.CRS.from_epsg(code), 1.0, 1.0)


def read_header_reference(header: laspy.LasHeader, units: str | None = None) -> SpatialReference:
    """Return a LAS file's spatial reference. `units` overrides the file; a unit key overrides the file's CRS."""
    records = [*header.vlrs, *(header.evlrs or [])]
    keys = {
        key.id: key.value_offset
        for record in records
        if isinstance(record, GeoKeyDirectoryVlr)
        for key in record.geo_keys
        if key.tiff_tag_location == 0  # the value is in the key itself
    }
    wkt = next((record.string for record in records if isinstance(record, WktCoordinateSystemVlr)), "")
    crs = _parse_crs(wkt) or _parse_geo_keys(keys)
    if units:
        require_known("units", units, UNITS)
        crs = None if crs and crs.is_geographic else crs
        return SpatialReference(_set_axis_units(crs, UNITS[units], UNITS[units]), UNITS[units], UNITS[units])

    warnings: list[str] = []
    declared_horizontal, declared_vertical = _get_declared_units(crs, wkt)
    if crs.is_geographic if crs else keys.get(MODEL_TYPE) == GEOGRAPHIC_MODEL:
        horizontal = None
    else:
        horizontal = _resolve_unit("horizontal", declared_horizontal, keys.get(LINEAR_UNIT), warnings)
        if horizontal is None:
            horizontal = 1.0
            warnings.append(NO_UNIT_WARNING)
    vertical = _resolve_unit("vertical", declared_vertical, keys.get(VERTICAL_UNIT), warnings) or horizontal or 1.0
    return SpatialReference(_set_axis_units(crs, horizontal, vertical), horizontal, vertical, tuple(warnings))


def build_unit_reference(horizontal: str | None, vertical: str | None) -> SpatialReference:
    """Return the reference of a file without a CRS, from names in UNITS or "degrees". Each defaults to the other."""
    if horizontal == "degrees":
        warning = "longitude and latitude have no datum in the file; assuming WGS 84"
        return _build_local_reference(pyproj.CRS.from_epsg(4326), None, UNITS.get(vertical or "", 1.0), (warning,))
    if not horizontal and vertical in (None, "m", "degrees"):
        return SpatialReference(warnings=(NO_UNIT_WARNING,))
    horizontal = horizontal or vertical or ""
    require_known("units", horizontal, UNITS)
    return _build_local_reference(None, UNITS[horizontal], UNITS.get(vertical or "", UNITS[horizontal]), ())


def _build_local_reference(
    horizontal_crs: pyproj.CRS | None, horizontal: float | None, vertical: float, warnings: tuple[str, ...]
) -> SpatialReference:
    """Return a reference whose CRS declares both units, so that a LAS copy or a GeoTIFF preserves them."""
    if horizontal_crs is None:
        if horizontal is None or horizontal == vertical == 1:
            return SpatialReference(None, horizontal, vertical, warnings)
        unit = f'UNIT["{get_unit_name(horizontal)}",{horizontal!r}]'
        horizontal_crs = pyproj.CRS(f'LOCAL_CS["unknown",LOCAL_DATUM["unknown",32767],{unit}]')
    if vertical != (horizontal or 1):
        height = f'VERT_CS["unknown",VERT_DATUM["unknown",2005],UNIT["{get_unit_name(vertical)}",{vertical!r}]]'
        horizontal_crs = _build_compound_crs(horizontal_crs.name, [horizontal_crs, pyproj.CRS(height)])
    return SpatialReference(horizontal_crs, horizontal, vertical, warnings)


def _build_compound_crs(name: str, components: list[pyproj.CRS | None]) -> pyproj.CRS:
    return pyproj.CRS(pyproj.crs.CompoundCRS(name, components).to_wkt())  # pyproj's subclass fails in `to_2d`


def _is_probably_degrees(xyz: np.ndarray) -> bool:
    """Return whether x and y are within 360 of the origin, and span far less than z."""
    if len(xyz) < 10:
        return False
    low, high = np.percentile(xyz, [5, 95], axis=0)
    extent = high - low
    return bool(abs(np.r_[low[:2], high[:2]]).max() <= 360 and 0 < 5 * extent[:2].max() < min(extent[2], 2.5))


def _parse_crs(definition: str) -> pyproj.CRS | None:
    try:
        return pyproj.CRS(definition)
    except CRSError:
        return None


def _parse_geo_keys(keys: dict[int, int]) -> pyproj.CRS | None:
    # A user-defined projection also names its geographic base, which is not the CRS of the points.
    is_geographic = keys.get(MODEL_TYPE, GEOGRAPHIC_MODEL) == GEOGRAPHIC_MODEL and PROJECTED_CRS not in keys
    code = f"EPSG:{keys.get(GEOGRAPHIC_CRS if is_geographic else PROJECTED_CRS)}"
    return (VERTICAL_CRS in keys and _parse_crs(f"{code}+{keys[VERTICAL_CRS]}")) or _parse_crs(code)


def _get_declared_units(crs: pyproj.CRS | None, wkt: str) -> tuple[float | None, float | None]:
    if crs:
        factors = [axis.unit_conversion_factor for axis in crs.axis_info]
        return factors[0], factors[2] if len(factors) > 2 else None
    # PROJ rejects some vendors' WKT, though it declares its units: the last UNIT of each component applies to its axes.
    horizontal_wkt, _, vertical_wkt = wkt.partition("VERT_CS")
    pattern = r'UNIT\s*\[\s*"[^"]*"\s*,\s*(\d+\.?\d*)'
    horizontal = re.findall(pattern, horizontal_wkt) if "PROJCS" in horizontal_wkt else []
    vertical = re.findall(pattern, vertical_wkt)
    return float(horizontal[-1]) if horizontal else None, float(vertical[-1]) if vertical else None


@cache
def _get_linear_units() -> dict[int, pyproj.database.Unit]:
    return {int(unit.code): unit for unit in pyproj.get_units_map("EPSG", "linear").values()}


def get_unit_name(metres: float | None) -> str:
    """Return the EPSG name of the unit that is `metres` long, or "degree" for None."""
    if metres is None:
        return "degree"
    names = (unit.name for unit in _get_linear_units().values() if np.isclose(unit.conv_factor, metres, 1e-7, 0))
    return next(names, f"{metres:g} m")


def _resolve_unit(axis: str, declared: float | None, key: int | None, warnings: list[str]) -> float | None:
    if key not in _get_linear_units():
        return declared
    unit = _get_linear_units()[key]
    if declared and not np.isclose(declared, unit.conv_factor, 1e-7, 0):
        warnings.append(f"{axis} unit: the CRS says {get_unit_name(declared)}, the unit key {unit.name}; using the key")
    return unit.conv_factor


def _set_axis_units(crs: pyproj.CRS | None, horizontal: float | None, vertical: float) -> pyproj.CRS | None:
    """Return `crs` with axis units of `horizontal` and `vertical` metres."""
    if crs is None:
        return None
    if crs.is_bound:
        return _set_axis_units(crs.source_crs, horizontal, vertical)
    if crs.is_compound:
        components = [_set_axis_units(component, horizontal, vertical) for component in crs.sub_crs_list]
        return crs if components == crs.sub_crs_list else _build_compound_crs(crs.name, components)
    metres = vertical if crs.is_vertical else horizontal
    if metres is None or np.isclose(crs.axis_info[0].unit_conversion_factor, metres, 1e-7, 0):
        return crs
    definition = crs.to_json_dict()
    definition.pop("id", None)
    definition["name"] += f" ({get_unit_name(metres)})"
    for axis in definition["coordinate_system"]["axis"][:2]:
        axis["unit"] = {"type": "LinearUnit", "name": get_unit_name(metres), "conversion_factor": metres}
    return pyproj.CRS.from_json_dict(definition)
