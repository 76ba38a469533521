"""Export of a DTM as a cloud-optimised GeoTIFF."""

from pathlib import Path
from typing import Any

import numpy as np
import rasterio

from opengf_lib.geometry.grid import Grid
from opengf_lib.io.crs import SpatialReference, get_unit_name

NO_DATA = -9999.0


def write_geotiff(path: Path, grid: Grid, heights: np.ndarray, srs: SpatialReference, scale: np.ndarray) -> None:
    """Write `heights`, given in metres, in the units of `srs`. `scale` is the metres per unit along x, y and z."""
    west, _, _, north = grid.extent
    transform = rasterio.Affine(grid.cell / scale[0], 0, west / scale[0], 0, -grid.cell / scale[1], north / scale[1])
    profile = {"width": grid.columns, "height": grid.rows, "count": 1, "dtype": "float32", "nodata": NO_DATA}
    options = {"compress": "deflate", "predictor": "yes", "bigtiff": "if_safer"}
    components: list[Any] = (srs.crs.sub_crs_list if srs.crs else None) or [srs.crs]
    # GeoTIFF cannot pair a local plane with a vertical CRS, and reads one without an EPSG code as metres.
    drops_vertical_crs = len(components) > 1 and (
        components[0].is_engineering or (srs.vertical != 1 and not components[1].to_epsg(100))
    )
    crs = srs.crs and (components[0] if drops_vertical_crs else srs.crs).to_wkt()
    # Built in memory: GDAL only logs a failed write to disk, whereas Python raises OSError.
    with rasterio.MemoryFile() as memory:
        with memory.open(driver="COG", crs=crs, transform=transform, **profile, **options) as dataset:
            dataset.write(np.nan_to_num(heights[::-1] / scale[2], nan=NO_DATA).astype(np.float32), 1)
            dataset.units = [get_unit_name(srs.vertical)]
        path.write_bytes(memory.getbuffer())
