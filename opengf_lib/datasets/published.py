"""The two papers' tables, as printed."""

import pandas as pd

from opengf_lib.errors import require_known
from opengf_lib.paths import PROJECT


def published_table(paper: str, number: int) -> pd.DataFrame:
    """Return table `number` of the `paper` "qin2023" or "nurunnabi2021" in long format, one value per row.

    Parameters
    ----------
    paper : str
    number : int

    Examples
    --------
    >>> float(published_table("qin2023", 4).query("method == 'KPConv' and metric == 'oa'")["value"].item())
    97.79
    """
    tables = {path.stem: path for path in (PROJECT / "data" / "published").glob("*.csv")}
    name = f"{paper}_table{number:02}"
    require_known("table", name, tables)
    return pd.read_csv(tables[name])
