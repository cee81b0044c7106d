"""Matching a model's classes to a dataset's, by name."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from crispseg.errors import CrispsegError, one_line
from crispseg.structures.names import name_key

# LVIS's name for each COCO class that it calls something else, by the two sets' WordNet synsets.
# These hold for LVIS alone: elsewhere a "ball" or a "baby" may be just that.
_LVIS_NAMES = {
    "baby": "person",  # Version 0.5 only.
    "ball": "sports ball",
    "bus_(vehicle)": "bus",
    "car_(automobile)": "car",
    "cellular_telephone": "cell phone",
    "computer_keyboard": "keyboard",
    "doughnut": "donut",
    "fireplug": "fire hydrant",
    "flowerpot": "potted plant",
    "hair_dryer": "hair drier",
    "laptop_computer": "laptop",
    "microwave_oven": "microwave",
    "mouse_(computer_equipment)": "mouse",
    "necktie": "tie",
    "orange_(fruit)": "orange",
    "remote_control": "remote",
    "ski": "skis",
    "television_set": "tv",
    "train_(railroad_vehicle)": "train",
}


def match_classes(
    predicted: Sequence[str], labelled: Sequence[str], *, lvis: bool
) -> NDArray[np.int64]:
    """Return each predicted class's index among the labelled ones, or -1.

    The exact name wins; then one that differs in case or separators; then a known synonym.
    """
    synonyms = {name_key(name): index for index, name in enumerate(labelled)}
    if lvis:
        renamed = {
            name_key(_LVIS_NAMES[name]): i for i, name in enumerate(labelled) if name in _LVIS_NAMES
        }
        synonyms = renamed | synonyms
    exact = {name: index for index, name in enumerate(labelled)}
    # A class that has its own namesake is not also given to a look-alike.
    claimed = {exact[name] for name in predicted if name in exact}
    spare = {key: index for key, index in synonyms.items() if index not in claimed}
    matches = np.array(
        [exact.get(name, spare.get(name_key(name), -1)) for name in predicted], np.int64
    )
    if not (matches >= 0).any():
        raise CrispsegError(
            f"the predicted classes ({abridge(predicted)}) share no name with the data's "
            f"({abridge(labelled)}); rename the data's classes or train a model on them"
        )
    return matches


def abridge(names: Sequence[str]) -> str:
    """Join the first few names for a message."""
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return one_line(", ".join(names[:5])) + more
