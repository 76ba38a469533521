"""`make answers`: run the notebooks' exercises, and print their findings and failures.

    python tests/answers.py [--profile NAME] [--out DIRECTORY] [NN | NN.1 | NN.2 ...]

Compare the findings with the answers by hand. The numbers in an answer that the run's outputs lack are listed as a
hint; they may be those of the unchanged notebook.
"""

import argparse
import re
import sys
from pathlib import Path

import nbformat

from opengf_lib.errors import InputError
from opengf_lib.study.provenance import list_code_cells
from opengf_lib.study.runner import find_notebooks, plan_study, run_notebook

# "NN.1" overrides parameters. "NN.2" replaces source text, which must occur exactly once in the notebook's code.
EXERCISES = {
    "00.1": {"parameters": {"tile": "fr_mountain_forest_2"}},
    "00.2": {"edits": [("method=method)", "method=method) & (np.arange(len(cloud)) % 10 == 0)")]},
    "01.1": {"parameters": {"block_size": 60}},
    "01.2": {"edits": [('"eastern half": x > np.median(x),', '"2 m squares": (x // 2 + y // 2) % 2 == 0,')]},
    "02.1": {"parameters": {"search_budget": 4}},
    "02.2": {"edits": [("surface = open_surface(", "surface = erode_surface("), ("assert mismatch_count == 0", "")]},
    "03.1": {"parameters": {"grid": 2.0, "steps": 2}},
    "03.2": {"edits": [("strides = (1, 32)", "strides = (1,)")]},
    "04.1": {"parameters": {"block": 5}},
    "04.2": {
        "edits": [
            (
                "# Your register_method(...) calls go here.",
                """def filter_cell_minimum(xyz, cell=10.0, threshold=0.5):
    heights = pd.Series(xyz[:, 2])
    minima = heights.groupby([xyz[:, 0] // cell, xyz[:, 1] // cell]).transform("min")
    return (heights - minima < threshold).to_numpy()


register_method("cell minimum", filter_cell_minimum, search_space={"cell": [3, 10], "threshold": [0.5, 1.5]})""",
            )
        ]
    },
    "05.1": {"parameters": {"area_size": 50}},
    "05.2": {"edits": [("flip_fraction = 0.02", "flip_fraction = 0.005")]},
    "06.1": {"parameters": {"search_budget": 1, "roof_widths": [20, 30, 45, 70]}},
    "06.2": {
        "edits": [("sorted(set(roof_widths))", 'sorted(set(roof_widths))\nconfigs["SMRF"] = ("smrf", {"window": 110})')]
    },
    "07.1": {"parameters": {"seeds": 2}},
    "07.2": {"edits": [("logits, _ = ", "pool_points = lambda features: features.mean(dim=1)\nlogits, _ = ")]},
    "08.1": {"parameters": {"quick": True, "densities": [0.3]}},
    "08.2": {"edits": [("divisions=16", "divisions=64")]},
    "09.1": {"parameters": {"search_budget": 4}},
    "09.2": {"edits": [("(isprs_blocks, draws, seed, resample_sites=True)", "(isprs_blocks, draws, seed)")]},
    "10.1": {"parameters": {"site": "fr_mountain_forest_2"}},
    "10.2": {"edits": [("resample_sites=False", "resample_sites=True")]},
    "11.1": {"parameters": {"fine_rate": 1.0, "fine_steps": 10}},
    "11.2": {
        "edits": [('network = load_weights("reliefnet")', "from opengf_lib import ReliefNet; network = ReliefNet()")]
    },
    "12.1": {"parameters": {"small_effect": 5.0}},
    "12.2": {"edits": [('BENCHMARK = "04_blocks"', 'BENCHMARK = "04_paper_blocks"')]},
}
NUMBER = r"(?<![\w.])\d[\d,]*(?:\.\d+)?"


def list_answers(path):
    """Return the text of each exercise's answer in a notebook."""
    text = "\n".join(cell.source for cell in nbformat.read(path, 4).cells).partition("## Exercise")[2]
    return [answer.strip() for answer in re.findall(r"</summary>(.*?)</details>", text, re.DOTALL)]


def apply_edits(notebook, edits):
    """Apply each (old, new) replacement to the code cells. Raise InputError unless `old` occurs exactly once."""
    cells = list_code_cells(notebook)
    for old, new in edits:
        match_count = sum(cell.source.count(old) for cell in cells)
        if match_count != 1:
            raise InputError(f"The code contains {old!r} {match_count} times, expected once.")
        for cell in cells:
            cell.source = cell.source.replace(old, new)


def run_exercise(exercise_id, profile, output_directory):
    """Execute the notebook with the exercise's parameters and edits, and return the path of the executed copy."""
    exercise = EXERCISES[exercise_id]
    ((path, parameters),) = plan_study(profile, [exercise_id[:2]], exercise.get("parameters", {})).items()
    notebook = nbformat.read(path, 4)
    apply_edits(notebook, exercise.get("edits", []))
    output_directory.mkdir(parents=True, exist_ok=True)
    edited_path = output_directory / path.name
    nbformat.write(notebook, edited_path)
    run_notebook(edited_path, parameters, output_directory, {}, {})
    return output_directory / "notebooks" / path.name


def list_output_texts(path):
    """Return the text of each output of a notebook. Tables come from their HTML, which omits fewer columns."""
    outputs = [output for cell in list_code_cells(nbformat.read(path, 4)) for output in cell.outputs]
    bundles = [output.get("data", {"text/markdown": output.get("text", "")}) for output in outputs]
    return [bundle.get("text/markdown") or bundle.get("text/html", "") for bundle in bundles]


def list_numbers(text):
    """Return the numbers in `text` as strings, without thousands separators."""
    return [number.replace(",", "") for number in re.findall(NUMBER, text)]


def find_unsupported_numbers(answer, text):
    """Return the numbers in `answer` to which no number in `text` rounds, except those after "about"."""
    values = [float(number) for number in list_numbers(text)]
    unsupported = []
    for number in list_numbers(re.sub(rf"about\s+{NUMBER}", "", answer)):
        decimal_count = len(number.partition(".")[2])
        tolerance = 0.5001 * 0.1**decimal_count
        if not any(abs(float(number) - value) < tolerance for value in values):
            unsupported.append(number)
    return unsupported


def print_findings(exercise_id, executed_path):
    """Print the findings of an executed exercise, and the numbers of its answer that the outputs lack."""
    texts = list_output_texts(executed_path)
    for text in texts:
        if text.startswith("**Finding"):
            print(f"  {text}")
    answers = list_answers(find_notebooks([exercise_id[:2]])[0])
    index = int(exercise_id[3:]) - 1
    answer = " ".join(answers[index : index + 1])
    if unsupported := find_unsupported_numbers(answer, f"{' '.join(texts)} {EXERCISES[exercise_id]}"):
        print(f"  Numbers in the answer but not in the outputs: {', '.join(unsupported)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("exercises", nargs="*", help="exercise ids or notebook numbers; all by default")
    parser.add_argument("--profile", default="laptop")
    parser.add_argument("--out", type=Path, default=Path("runs", "answers"))
    arguments = parser.parse_args()
    selected = set(arguments.exercises)
    if unknown := selected - EXERCISES.keys() - {exercise_id[:2] for exercise_id in EXERCISES}:
        parser.error(f"unknown exercises: {', '.join(sorted(unknown))}")
    failed_ids = []
    for exercise_id in sorted(EXERCISES):
        if selected and not selected & {exercise_id, exercise_id[:2]}:
            continue
        print(f"Exercise {exercise_id}", flush=True)
        try:
            print_findings(exercise_id, run_exercise(exercise_id, arguments.profile, arguments.out / exercise_id))
        except InputError as error:
            failed_ids.append(exercise_id)
            print(f"  FAILED: {error}")
    if failed_ids:
        sys.exit(f"Failed: {', '.join(failed_ids)}")


if __name__ == "__main__":
    main()
