"""Int8 plans for an export's graphs, with the ranges of the user's photos."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from msgspec import structs

from crispseg.datasets import Sample
from crispseg.inference.loading import assemble
from crispseg.inference.runtimes import Runtime
from crispseg.inference.runtimes.graph import Graph
from crispseg.inference.runtimes.pytorch import TorchGraph
from crispseg.model_folder import Folder, Int8Plan, TrainedFolder
from crispseg.models.networks import read_network
from crispseg.models.stored import stored_graph
from crispseg.training.int8 import LENIENCE, Spans, calibrate, typical, watching


@dataclass(frozen=True)
class _Watcher(Runtime):
    """Records the values at the points that each graph's own plan rounds."""

    hooks: ExitStack = field(default_factory=ExitStack)
    seen: dict[str, tuple[Int8Plan, Spans, Spans]] = field(default_factory=dict)

    def load(self, folder: Folder, name: str) -> Graph:
        network = stored_graph(folder, name)[0]
        if not name.endswith("-adapted") and (plan := folder.int8_plan(name)):
            spans = self.hooks.enter_context(watching(network, plan.inputs, plan.outputs))
            self.seen[name] = plan, *spans
        return TorchGraph(network, self.device)


def int8_plans(
    folder: Folder, graphs: Sequence[str], photos: Sequence[Sample]
) -> dict[str, Int8Plan]:
    """By graph. What is not watched keeps its shipped ranges, or else stays in float32."""
    if isinstance(folder, TrainedFolder):
        return dict.fromkeys(graphs, calibrate(read_network(folder), folder.settings, photos))
    watcher = _Watcher("cpu", "float32")
    with watcher.hooks:
        model = assemble(folder, watcher)
        for photo in photos:
            model.predict(photo.pixels(), conf=LENIENCE * model.conf)
    shipped = {name: plan for name in graphs if (plan := folder.int8_plan(name))}
    return shipped | {
        name: structs.replace(plan, inputs=typical(inputs), outputs=typical(outputs))
        for name, (plan, inputs, outputs) in watcher.seen.items()
        if inputs or outputs
    }
