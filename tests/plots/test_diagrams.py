import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Annotation

from opengf_lib import InputError, plots

PATH = {(0, 0): "input\n3 channels", (0, 2): "encoder", (1, 2): "head"}


def test_plot_diagram_draws_arrows_between_box_edges():
    axes = Figure().subplots()
    plots.plot_diagram(axes, PATH, {(1, 0): "context"}, [((1, 0), (1, 2))])
    arrows = [text for text in axes.texts if isinstance(text, Annotation)]
    assert len(axes.patches) == 4
    assert [arrow.arrow_patch.get_linestyle() for arrow in arrows] == ["-", "-", "--"]
    expected = [[(0.42, 0), (1.58, 0)], [(2, 0.35), (2, 0.65)], [(0.42, 1), (1.58, 1)]]
    np.testing.assert_allclose([(arrow.xyann, arrow.xy) for arrow in arrows], expected)


@pytest.mark.parametrize("end", [(5, 5), (0, 0)])
def test_plot_diagram_rejects_a_link_without_a_second_box(end):
    with pytest.raises(InputError, match="links must join two boxes"):
        plots.plot_diagram(Figure().subplots(), PATH, links=[((0, 0), end)])
