"""What follows the last step: fitting the CRF, the threshold and int8 to the best weights."""

import time
from collections.abc import Sequence

from msgspec import structs

from crispseg.datasets import Sample
from crispseg.evaluation import Scores
from crispseg.inference.pipelines.rcnn import MaskRcnn
from crispseg.model_folder import Int8Plan, Trained, TrainedFolder
from crispseg.models.networks import Network
from crispseg.options import AnyOptions, MaskRcnnCrfOptions
from crispseg.progress import console
from crispseg.training import int8
from crispseg.training.crf_fit import fit_crf
from crispseg.training.data import Data
from crispseg.training.pacing import Pacing
from crispseg.training.validation import pipeline_of, validate

CRF_SHARE, INT8_SHARE = 0.06, 0.1
"""The most of a timed run that each may take."""
CRF_SECONDS = 40


def before_fitting(options: AnyOptions) -> AnyOptions:
    """While the network trains, a CRF that is still to be fitted is left out."""
    if isinstance(options, MaskRcnnCrfOptions) and options.crf_holdout:
        return structs.replace(options, crf_omega=0.0)
    return options


def fit_threshold(settings: Trained, val_scores: Scores) -> Trained:
    """Return `settings` with the confidence threshold that has the best F1 in `val_scores`."""
    thresholds = (measure.best_conf for measure in (val_scores.mask, val_scores.box) if measure)
    return structs.replace(settings, conf=next((x for x in thresholds if x), settings.conf))


class Finisher:
    def __init__(self, options: AnyOptions, data: Data, pacing: Pacing) -> None:
        self._options, self._data, self._pacing = options, data, pacing
        self.changes_masks = before_fitting(options) != options

    def _uses_int8(self) -> bool:
        is_long_enough = INT8_SHARE * self._pacing.budget >= int8.COMPILE_SECONDS
        return is_long_enough and int8.gains_from_int8(self._options)

    def _crf_seconds(self) -> float:
        return min(CRF_SHARE * self._pacing.budget, CRF_SECONDS) * self.changes_masks

    def seconds(self, val_count: int) -> float:
        """What fitting the CRF and int8 is expected to take, with `val_count` val images."""
        image_count = int8.CALIBRATION_IMAGE_COUNT + val_count
        int8_seconds = image_count * self._pacing.photo_seconds + int8.COMPILE_SECONDS
        return self._crf_seconds() + int8_seconds * self._uses_int8()

    def finish(
        self, network: Network, folder: TrainedFolder, val: Sequence[Sample], scores: Scores | None
    ) -> tuple[Trained, Int8Plan | None, Scores]:
        """Return the final settings, the int8 plan if it is accurate, and the scores on `val`.

        `folder` has the network's weights, and `scores` are theirs if they are already known.
        """
        settings = folder.settings
        if isinstance(self._options, MaskRcnnCrfOptions) and self.changes_masks:
            pipeline = pipeline_of(network, settings)
            assert isinstance(pipeline, MaskRcnn)
            allowed = self._crf_seconds() if self._pacing.timed else float("inf")
            options = fit_crf(
                pipeline, self._options, self._data.held_out, time.monotonic() + allowed
            )
            if not options.crf_omega:
                console.print("warning: no held-out object was found, so the CRF stays off")
            settings = structs.replace(settings, options=options)

        if scores is None or self.changes_masks:
            scores = validate(pipeline_of(network, settings), val, "val")
        settings, plan = fit_threshold(settings, scores), None
        if self._uses_int8():
            samples = self._data.some_training_photos(int8.CALIBRATION_IMAGE_COUNT)
            plan = int8.int8_plan(network, TrainedFolder(folder.path, settings), samples, scores)
        return structs.replace(settings, int8=plan is not None), plan, scores
