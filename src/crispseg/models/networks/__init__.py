"""The trainable architectures: each is a few lines that put parts together."""

from safetensors import SafetensorError
from safetensors.torch import load_file

from crispseg.errors import CrispsegError
from crispseg.model_folder import TrainedFolder
from crispseg.models.networks.base import Network
from crispseg.models.networks.condinst import CondInst
from crispseg.models.networks.crisp import Crisp
from crispseg.models.networks.rcnn import MaskRcnn, RefineMask
from crispseg.options import Options

NETWORKS: dict[str, type[Network]] = {
    "crisp": Crisp,
    "condinst": CondInst,
    "refinemask": RefineMask,
    "maskrcnn": MaskRcnn,
    "maskrcnn-crf": MaskRcnn,
}


def make_network(options: Options, classes: int, pretrained: bool = False) -> Network:
    return NETWORKS[options.arch](options, classes, pretrained)


def read_network(folder: TrainedFolder) -> Network:
    """The folder's network, ready for inference."""
    if folder.export:
        raise CrispsegError(
            f"{folder.path} is an export, which cannot be trained; give the model it was made from"
        )
    network = make_network(folder.settings.options, len(folder.settings.classes))
    try:
        network.load_state_dict(load_file(file := folder.weights()))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise CrispsegError(f"{file} is missing or damaged; copy the model again") from error
    return network.eval().requires_grad_(False)
