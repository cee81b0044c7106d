"""A graph of any model folder, as a module and the inputs that it takes."""

from torch import nn

from crispseg.model_folder import Folder, Int8Plan, TrainedFolder
from crispseg.models.graphs import BLUEPRINTS, ROWS, Input, build
from crispseg.models.layers import fold_norms
from crispseg.models.neck import CHANNELS
from crispseg.models.quantization import quantize

_DEBLURRING_GRAPHS = ("deblurrer", "detr-adapted")
_SHARED_GRAPHS = ("refiner", "mobilenet", "mobilenet-head", "mask-prompt", "guided-refiner")
"""The boundary refiner, and the graphs of `refine`."""


def graph_names(folder: Folder) -> list[str]:
    if isinstance(folder, TrainedFolder):
        from crispseg.models.networks import read_network

        return list(read_network(folder).graphs())
    detector = folder.settings.detector
    deblurring = _DEBLURRING_GRAPHS if detector == "detr" else ()
    return [detector, f"{detector}-head", *deblurring, *_SHARED_GRAPHS]


def count_maps(folder: Folder, name: str) -> int:
    """How many of a graph's last outputs are the neck's maps, which only the mask head reads."""
    if isinstance(folder, TrainedFolder):
        has_neck = (folder.settings.architecture, name) == ("crisp", "image")
    else:
        has_neck = BLUEPRINTS[name].has_neck
    return len(CHANNELS) * has_neck


def stored_graph(
    folder: Folder, name: str, plan: Int8Plan | None = None
) -> tuple[nn.Module, tuple[Input, ...]]:
    network: nn.Module
    if isinstance(folder, TrainedFolder):
        from crispseg.models.networks import read_network  # timm takes seconds to import.

        network = trained = read_network(folder)
        fold_norms(trained)
        graph, inputs = trained.graph(name), trained.graphs()[name]
    else:
        network = graph = build(folder, name)
        inputs = BLUEPRINTS[name].inputs
    if plan:
        quantize(network, plan)
    # Small batches waste little on filling, and stay in the processor's cache.
    batch = 8 if name.endswith("refiner") else 1
    return graph.eval(), tuple(
        (tuple(batch if size == ROWS else size for size in shape), dtype) for shape, dtype in inputs
    )
