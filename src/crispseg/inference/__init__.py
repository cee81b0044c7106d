"""Prediction: a NumPy driver around a few graphs. It imports PyTorch only to build them."""

from crispseg.inference.jobs import Job
from crispseg.inference.loading import load
from crispseg.inference.model import Model, Tiled
from crispseg.inference.refine_job import RefineJob
from crispseg.inference.refining import MaskRefiner, load_refiner

__all__ = ["Job", "MaskRefiner", "Model", "RefineJob", "Tiled", "load", "load_refiner"]
