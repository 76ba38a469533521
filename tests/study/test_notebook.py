"""The outputs of a notebook run."""

import matplotlib.pyplot as plt
import pandas as pd
import pytest

from opengf_lib.errors import InputError
from opengf_lib.study import notebook


def test_save_figure_is_independent_of_the_version_and_save_table_records_it(tmp_path, monkeypatch):
    images = []
    for version in ("1.0.0", "2.0.0"):
        monkeypatch.setattr(notebook, "__version__", version)
        run = notebook.start_run("99", None, out=str(tmp_path))
        run.save_figure(plt.subplots()[0], "empty")
        run.save_table(pd.DataFrame({"oa": [90.0]}), "scores")
        images.append((tmp_path / "figures" / "99_empty.png").read_bytes())
        assert pd.read_csv(tmp_path / "results" / "99_scores.csv")["version"].item() == version
    assert images[0] == images[1]
    assert b"Matplotlib" not in images[0]


def test_reset_directory_deletes_only_a_directory_that_a_run_created(tmp_path):
    run = notebook.start_run("99", None, out=str(tmp_path))
    stale_file = run.reset_directory("blocks") / "stale.laz"
    stale_file.touch()
    run.reset_directory("blocks")
    assert not stale_file.exists()

    user_file = run.prepare_path("survey", "tile.laz")
    user_file.touch()
    with pytest.raises(InputError, match="not created by a run"):
        run.reset_directory("survey")
    assert user_file.exists()
