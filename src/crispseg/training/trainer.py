"""The training loop, for every architecture and any number of processes."""

import math
import os
import time
from collections import defaultdict
from dataclasses import replace
from itertools import cycle, islice
from statistics import fmean
from typing import Any

import msgspec
import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from crispseg.evaluation import Scores, write_report
from crispseg.model_folder import FORMAT_VERSION, Trained, TrainedFolder
from crispseg.models.networks import Network, read_network
from crispseg.models.networks.crisp import Crisp
from crispseg.models.transformation import Transformation
from crispseg.progress import console, step
from crispseg.training.batches import Order, batches
from crispseg.training.config import Config
from crispseg.training.data import Data
from crispseg.training.display import deferred_interrupts, progress_bar
from crispseg.training.examples import Examples
from crispseg.training.finishing import Finisher, before_fitting, fit_threshold
from crispseg.training.flipping import get_flipped_labels
from crispseg.training.history import Board, Row, curves, to_csv
from crispseg.training.learner import Learner
from crispseg.training.opening import open_run
from crispseg.training.pacing import REPORT_SECONDS, VALIDATION_SHARE, Pacing
from crispseg.training.run_folder import RunFolder
from crispseg.training.transforming import for_run
from crispseg.training.validation import pipeline_of, predict, validate

CACHE_BYTES = 2**30
"""For decoded photos, shared between a process's loaders."""
STEPS_A_ROW = 20
SECONDS_A_CHECKPOINT = 60
HASHING_FRACTION = 0.05
"""Of a timed run, the most that goes into perceptual hashes of the training images."""


class Trainer:
    def __init__(
        self,
        config: Config,
        data: Data,
        network: Network,
        accelerator: Accelerator,
        device: torch.device,
        folder: RunFolder | None,
        checkpoint: dict[str, Any] | None,
        started: float,
        init_digest: str | None = None,
    ) -> None:
        """Only the first process has a `folder`. `started` is by `time.monotonic`."""
        self.config, self.data, self.folder = config, data, folder
        self._accelerator, self._device, schedule = accelerator, device, config.schedule
        self.learner = Learner(network, schedule, accelerator, device)
        self.step, self._scored = 0, 0
        """The steps made, and how many validation photos are scored; 0 until that is decided."""
        self._rows: list[Row] = []
        self._transform = checkpoint and checkpoint["transform"]
        """The transformation network's weights, once it has them."""
        if checkpoint:
            self.learner.load_state_dict(checkpoint["learner"])
            self.step, self._scored, self._rows = (
                checkpoint[k] for k in ("step", "scored", "rows")
            )
            started -= checkpoint["seconds"]
        self._order = Order(
            len(data.train), schedule, accelerator.process_index, accelerator.num_processes
        )
        self._pacing = Pacing(schedule, self._order.steps_an_epoch, started)
        self._finisher = Finisher(config.options, data, self._pacing)
        options, names = before_fitting(config.options), data.dataset.classes
        self._settings = Trained(
            FORMAT_VERSION,
            options.arch,
            names,
            data.dataset.category_ids,
            options,
            image_channels=schedule.image_channels or None,
        )
        self._provenance: dict[str, Any] = {}
        """What a resumed run must match, or cannot recompute."""
        if folder:
            images = data.record_training_images(HASHING_FRACTION * self._pacing.budget)
            self._settings = msgspec.structs.replace(self._settings, training_images=images)
            self._provenance = {
                "data": data.fingerprint(),
                "image_digest": data.compute_image_digest(),
                "init_digest": init_digest,
                "inherited_images": msgspec.json.encode(data.inherited_images).decode(),
                "is_format_1_split": data.is_format_1_split,
            }
        self._losses: dict[str, list[float]] = defaultdict(list)
        self._best: Scores | None = None
        self._to_time = cycle(data.val)
        self._save()
        self._board = Board(folder.path, self.step) if folder else None

    def run(self) -> Scores | None:
        """Train to the end. The first process returns the saved model's validation scores."""
        schedule, order, pacing = self.config.schedule, self._order, self._pacing
        workers = schedule.workers
        if workers < 0:  # On a CPU the network needs every core.
            cores = (os.cpu_count() or 1) // self._accelerator.num_processes
            workers = 0 if self._device.type == "cpu" else min(cores - 1, 8)
        cache = CACHE_BYTES // max(workers, 1)
        examples = Examples(
            self.data.train,
            self.config.options,
            schedule,
            cache,
            self._transformation(),
            get_flipped_labels(self.data.dataset.classes),
        )
        stream = batches(examples, order, self.step, max(workers, 0), self._device)
        with deferred_interrupts() as interrupt, progress_bar(bool(self.folder)) as show:
            if not self.step and isinstance(network := self.learner.network, Crisp):
                opening = open_run(network, self._settings, schedule, self.data, examples, pacing)
                for doing in opening if self.folder else ():
                    show(pacing.seconds / pacing.budget, doing)
                    if interrupt.is_set():
                        raise KeyboardInterrupt
                self.learner.broadcast_weights()
            progress = self._agree(interrupt.is_set())[0] if self.step else 0.0
            while progress < 1:
                # Seeded by the step, so that a checkpoint needs no generator's state.
                key = (schedule.seed, self.step, self._accelerator.process_index)
                torch.manual_seed(int(np.random.default_rng(key).integers(2**62)))
                rate = schedule.rate(self.step, progress)
                losses = self.learner.step(list(islice(stream, order.parts)), self.step, rate)
                self.step += 1
                self._note(losses, rate)
                progress, validating, saving, stopping = self._agree(interrupt.is_set())
                show(progress, f"step {self.step:,}, loss {sum(losses.values()):.3f}")
                if saving and pacing.timed and not (self._scored and pacing.photo_seconds):
                    self._time_photos()
                if validating and not stopping and progress < 1:
                    self._validate()
                if validating or saving or stopping:
                    self._save()
                if stopping:
                    raise KeyboardInterrupt
        self._save()
        self._validate()
        self._save()
        return self._finish(self.folder) if self.folder else None

    def _transformation(self) -> Transformation | None:
        """The first process fits it, once in a run."""
        config, network = self.config, Transformation()
        if not config.schedule.transform:
            return None
        if self.folder and not self._transform:
            with step("Preparing the transformation network."):
                fitted = for_run(self.data, config.options, config.schedule, self._pacing.budget)
            self._transform = fitted.state_dict()
        network.load_state_dict(gather_object([self._transform])[0])
        return network.eval().requires_grad_(False)

    def _time_photos(self) -> None:
        """A few others each time, since photos differ and a better network outlines less."""
        pipeline, pacing = pipeline_of(self.learner.ema_model, self._settings), self._pacing
        began = pacing.seconds
        for sample in islice(self._to_time, 2):
            before = pacing.seconds
            predict(pipeline, sample)
            pacing.timed_a_photo(pacing.seconds - before)
            if pacing.seconds - began > 0.005 * pacing.budget:
                break

    def _val_photos(self) -> int:
        return self._scored or self._pacing.affordable(len(self.data.val), VALIDATION_SHARE)

    def _agree(self, interrupted: bool) -> tuple[float, bool, bool, bool]:
        """Progress, and whether to validate and save, by the first process's clock; and to stop."""
        pacing, photos = self._pacing, self._val_photos()
        validations = 1 + self._finisher.changes_masks
        reserve = validations * photos * pacing.photo_seconds + self._finisher.seconds(photos)
        progress = pacing.progress(self.step, reserve + REPORT_SECONDS)
        validating = pacing.validation_due(self.step, photos, progress)
        saving = pacing.seconds - self._saved > min(SECONDS_A_CHECKPOINT, pacing.budget / 3)
        views = gather_object([(progress, validating, saving, interrupted)])
        progress, validating, saving, _ = views[0]
        return progress, validating, saving, any(view[3] for view in views)

    def _note(self, losses: dict[str, float], rate: float) -> None:
        for name, loss in losses.items():
            self._losses[name].append(loss)
        self._losses["rate"] = [rate]
        if self.step % STEPS_A_ROW == 0:
            self._log({})

    def _log(self, figures: Row) -> None:
        """Add the losses since the last row, and `figures`, to this step's row."""
        means = {k if k == "rate" else f"loss/{k}": fmean(v) for k, v in self._losses.items()}
        self._losses.clear()
        if not self._rows or self._rows[-1]["step"] != self.step:
            epoch = self.step / self._order.steps_an_epoch
            self._rows.append({"step": self.step, "epoch": epoch, "seconds": self._pacing.seconds})
        self._rows[-1] |= means | figures
        if self._board:
            self._board.add({"step": self.step} | means | figures)

    def _validate(self) -> None:
        self.learner.broadcast_buffers()
        pipeline, began = pipeline_of(self.learner.ema_model, self._settings), time.monotonic()
        # The first validation decides how many photos all of them score.
        limit = math.inf if self._scored else VALIDATION_SHARE * self._pacing.budget
        photos = self.data.val[: self._scored or None]
        scores = validate(pipeline, photos, "val", self._accelerator, seconds=limit)
        self._scored = scores.images
        self._pacing.validated(self._scored, time.monotonic() - began)
        figures = {kind: measure.ap or 0.0 for kind, measure in scores.measures.items()}
        self._log({f"ap/{kind}": ap for kind, ap in figures.items()})
        if self.folder:
            score = figures.get("mask", figures["box"])
            if best := score >= self.folder.best_score(self._settings):
                settings = fit_threshold(self._settings, scores)
                self.folder.save_model(settings, self.learner.ema_model, score)
                self._best = scores
            minutes, seconds = divmod(round(self._pacing.seconds), 60)
            aps = ", ".join(f"{kind} AP {ap:.1f}" for kind, ap in figures.items())
            epoch = self._rows[-1]["epoch"]
            console.print(f"{minutes}:{seconds:02} epoch {epoch:.1f}: {aps}{' (best)' * best}")

    def _save(self) -> None:
        self._saved = self._pacing.seconds
        if self.folder:
            state = {"step": self.step, "scored": self._scored, "rows": self._rows}
            state |= {"seconds": self._saved} | self._provenance
            state["transform"] = self._transform
            self.folder.save_checkpoint(self.config, state | {"learner": self.learner.state_dict()})
            self.folder.write("log.csv", to_csv(self._rows))

    def _finish(self, folder: RunFolder) -> Scores:
        best = TrainedFolder(folder.path, self._settings)
        network = read_network(best).to(self._device)
        val = self.data.val[: self._scored]
        settings, plan, scores = self._finisher.finish(network, best, val, self._best)
        folder.save_settings(settings, plan)
        scores = replace(
            scores,
            model_conf=settings.conf,
            excluded_images=self.data.excluded_images,
            notes=(*self.data.describe_exclusions(), *scores.notes),
        )
        if self._scored < len(self.data.val):
            console.print(
                f"To keep to the time, {self._scored:,} of {len(self.data.val):,} val photos were "
                "scored; `crispseg eval` scores all."
            )
        title = f"{settings.architecture} on {self.data.dataset.path.absolute().name}"
        write_report(scores, folder.path, title=title, curves=curves(self._rows))
        return scores
