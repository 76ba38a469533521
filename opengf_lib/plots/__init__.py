"""The study's figures: maps, cross-sections, charts and 3D views, in one palette."""

from opengf_lib.plots.charts import get_method_colour, plot_differences, plot_method_lines, plot_score_bars
from opengf_lib.plots.classes import (
    plot_class_points,
    plot_confusion_matrix,
    plot_misclassified_points,
)
from opengf_lib.plots.diagrams import plot_diagram
from opengf_lib.plots.maps import (
    create_map_figure,
    plot_class_map,
    plot_error_map,
    plot_hillshade,
    plot_raster,
    plot_site_map,
    plot_tin,
)
from opengf_lib.plots.profiles import Transect, plot_cross_section
from opengf_lib.plots.sensitivity import plot_class_effects, plot_effects, plot_run_scores
from opengf_lib.plots.style import COLOURS, add_legend, create_figure, remove_axes
from opengf_lib.plots.views import create_3d_widget, plot_3d_view, plot_crop, show_open3d_view

__all__ = [
    "COLOURS",
    "Transect",
    "add_legend",
    "create_3d_widget",
    "create_figure",
    "create_map_figure",
    "get_method_colour",
    "plot_3d_view",
    "plot_class_effects",
    "plot_class_map",
    "plot_class_points",
    "plot_confusion_matrix",
    "plot_crop",
    "plot_cross_section",
    "plot_diagram",
    "plot_differences",
    "plot_effects",
    "plot_error_map",
    "plot_hillshade",
    "plot_method_lines",
    "plot_misclassified_points",
    "plot_raster",
    "plot_run_scores",
    "plot_score_bars",
    "plot_site_map",
    "plot_tin",
    "remove_axes",
    "show_open3d_view",
]
