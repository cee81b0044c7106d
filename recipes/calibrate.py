"""Choose a model folder's default threshold: the one with the best F1 on training photos."""

from pathlib import Path

import cyclopts
import msgspec
import numpy as np

import crispseg
from crispseg.model_folder import SETTINGS_FILE, SHIPPED, ModelFolder, write_json
from crispseg.structures import Instances, Mask
from recipes.labels import Photo, mask_of, read_photos


def outcomes(found: Instances, ids: tuple[int, ...], photo: Photo) -> list[tuple[float, bool]]:
    """Each prediction's score, and whether it is the first to match an object at IoU 0.5."""
    truth = [(a, mask_of(a, found.size)) for a in photo.annotations]
    taken, results = set(), []
    for label, score, mask in zip(found.labels, found.scores, found.masks, strict=True):
        same = [(a, true) for a, true in truth if a["category_id"] == ids[label]]
        free = [(mask.iou(t), a["id"]) for a, t in same if not (a["iscrowd"] or a["id"] in taken)]
        iou, best = max(free, default=(0, None))
        if iou >= 0.5:
            taken.add(best)
        if iou >= 0.5 or not any(a["iscrowd"] and _covers(true, mask) for a, true in same):
            results.append((float(score), iou >= 0.5))
    return results


def _covers(crowd: Mask, mask: Mask) -> bool:
    return crowd.to_array()[mask.window][mask.crop].mean() >= 0.5


def main(data: Path, *, folder: Path = SHIPPED) -> None:
    """Set the threshold from the photos of DATA in which every object is labelled."""
    model = crispseg.load(folder, device="cpu")
    photos = [photo for photo in read_photos(data) if photo.record.get("complete")]
    objects = sum(not a["iscrowd"] for photo in photos for a in photo.annotations)
    scores, right = np.array(
        [
            outcome
            for photo in photos
            for outcome in outcomes(model.predict(photo.path, conf=0.4), model.category_ids, photo)
        ]
    ).T
    f1 = {
        conf: 2 * right[scores >= conf].sum() / ((scores >= conf).sum() + objects)
        for conf in np.arange(0.4, 0.96, 0.01).round(2).tolist()
    }
    best = max(f1, key=f1.__getitem__)
    print(f"conf {best}: F1 {f1[best]:.3f} on {len(photos)} photos")
    settings = msgspec.structs.replace(ModelFolder.open(folder).settings, conf=best)
    write_json(folder / SETTINGS_FILE, settings)


if __name__ == "__main__":
    cyclopts.run(main)
