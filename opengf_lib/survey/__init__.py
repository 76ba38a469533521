"""Inspection, classification, DTM generation, scoring and viewing of point files. Several files form one survey."""

from opengf_lib.survey.classification import classify_files
from opengf_lib.survey.elevation import write_terrain
from opengf_lib.survey.inspection import inspect_files, read_square
from opengf_lib.survey.scoring import score_files
from opengf_lib.survey.viewing import view_files

__all__ = ["classify_files", "inspect_files", "read_square", "score_files", "view_files", "write_terrain"]
