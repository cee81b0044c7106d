"""One self-contained HTML page about an evaluation or a comparison."""

import os
from pathlib import Path

from crispseg.datasets.output import OutputFolder
from crispseg.errors import CrispsegError
from crispseg.evaluation.comparison import Comparison
from crispseg.evaluation.report.charts import Curves, build_training_charts
from crispseg.evaluation.report.context import build_context
from crispseg.evaluation.robustness import Robustness
from crispseg.evaluation.scores import Scores
from crispseg.model_folder import SETTINGS_FILE
from crispseg.visualization.html import render_template

__all__ = ["REPORT_FILE", "Curves", "write_report"]

REPORT_FILE = "report.html"


def write_report(
    result: Scores | Comparison | Robustness,
    out: str | os.PathLike[str],
    *,
    title: str = "Evaluation",
    curves: Curves | None = None,
    x_label: str = "step",
    names: tuple[str, str] = ("the model", "the other model"),
) -> Path:
    """Write report.html in the directory `out`, and return its path. This runs no inference.

    `curves` are training curves, such as `{"Loss": {"mask": [(1, 0.9), (2, 0.7)]}}`, and `x_label`
    names their x axis. `names` are those of a comparison's candidate and baseline. A report inside
    a model directory embeds no image, so that sharing the model shares none.
    """
    if not isinstance(result, Scores | Comparison | Robustness):
        raise CrispsegError("a report needs the result of `evaluate`, `score` or `compare`")
    training_charts = build_training_charts(curves or {}, x_label)
    output = OutputFolder(Path(out))
    output.reserve(REPORT_FILE)
    directory = output.path.resolve()
    is_in_model = any((x / SETTINGS_FILE).exists() for x in (directory, *directory.parents))
    context = build_context(result, embed_images=not is_in_model)
    context |= {"title": title, "names": names, "training_charts": training_charts}
    output.write(REPORT_FILE, render_template("evaluation/report/report.html.j2", **context))
    return output.path / REPORT_FILE
