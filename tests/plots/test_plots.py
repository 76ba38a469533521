import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from clouds import MAP_OFFSET
from matplotlib.colors import to_hex

from opengf_lib import plots
from opengf_lib.cloud import PointCloud


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_plot_error_map_shows_type_1_blue_and_type_2_red(house):
    _, axes = plots.create_figure()
    plots.plot_error_map(axes, PointCloud(house.xyz + MAP_OFFSET, house.labels), house.xyz[:, 1] > 20)
    image = axes.images[0].get_array()
    middle = len(image) // 2
    south, roof, north = (image[row - 3 : row + 3, middle].mean(axis=0) for row in (10, middle, -10))
    assert (south.argmax(), roof.argmax()) == (2, 0)
    assert np.ptp(north) < 1e-6


def test_plot_hillshade_is_lit_from_north_west(house):
    x, y, _ = house.xyz.T
    _, axes = plots.create_figure()
    plots.plot_hillshade(axes, PointCloud(np.column_stack([x, y, -0.3 * np.hypot(x - 50, y - 50)]), house.labels))
    image = axes.images[0].get_array()[..., 0]
    assert image[-30, 30] > image[30, 30] > image[30, -30]


def test_plot_cross_section_selects_points_in_transect():
    cloud = PointCloud(np.array([[3, 4, 7], [3, 9, 1], [-3, -4, 2], [6, 8, 5]]) + MAP_OFFSET, np.array([2, 2, 2, 1]))
    _, axes = plots.create_figure()
    plots.plot_cross_section(
        axes, cloud, plots.Transect(tuple(MAP_OFFSET[:2]), tuple(MAP_OFFSET[:2] + np.array([30, 40])))
    )
    drawn = {collection.get_label(): collection.get_offsets().round(6).tolist() for collection in axes.collections}
    assert drawn == {"ground": [[5, 7]], "non-ground": [[10, 5]]}


def test_create_3d_widget_preserves_precision_at_map_coordinates(house):
    view = plots.create_3d_widget(PointCloud(house.xyz + MAP_OFFSET, house.labels), max_points=5000)
    north = np.concatenate([scatter.z for scatter in view.scatters])
    assert len(north) == 5000
    assert len(np.unique(north)) > 4500


def test_plot_score_bars_colour_is_independent_of_other_methods():
    for methods in (["PTD", "SMRF"], ["CSF", "mine", "SMRF"]):
        figure = plots.plot_score_bars(pd.DataFrame({"method": methods, "site": "a", "oa": 90.0}), ["oa"])
        assert to_hex(figure.axes[0].containers[-1][0].get_facecolor()) == plots.get_method_colour("SMRF")
