"""Box AP, mask AP and Boundary AP, for a model or a predictions file; comparisons; reports."""

from crispseg.evaluation.boundary import boundary_iou
from crispseg.evaluation.comparison import Comparison, compare
from crispseg.evaluation.predicted import Predicted, Predictions
from crispseg.evaluation.report import REPORT_FILE, Curves, write_report
from crispseg.evaluation.robustness import Robustness, evaluate_blur
from crispseg.evaluation.scores import AveragePrecision, Scores
from crispseg.evaluation.scoring import Model, evaluate, score

__all__ = [
    "REPORT_FILE",
    "AveragePrecision",
    "Comparison",
    "Curves",
    "Model",
    "Predicted",
    "Predictions",
    "Robustness",
    "Scores",
    "boundary_iou",
    "compare",
    "evaluate",
    "evaluate_blur",
    "score",
    "write_report",
]
