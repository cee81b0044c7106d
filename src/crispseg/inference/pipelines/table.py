"""The driver of each trained architecture."""

from crispseg.inference.pipelines.condinst import CondInst
from crispseg.inference.pipelines.crisp import Crisp
from crispseg.inference.pipelines.rcnn import MaskRcnn, MaskRcnnCrf, RefineMask
from crispseg.inference.pipelines.trained import TrainedPipeline

PIPELINES: dict[str, type[TrainedPipeline]] = {
    "crisp": Crisp,
    "condinst": CondInst,
    "refinemask": RefineMask,
    "maskrcnn": MaskRcnn,
    "maskrcnn-crf": MaskRcnnCrf,
}
