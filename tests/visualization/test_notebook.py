import base64
import io
import re

import numpy as np
from PIL import Image

from crispseg import Instances, Mask


def objects(count, name="cup", source=None, size=(1200, 1800)):
    masks = [Mask.from_crop(np.ones((40, 30), bool), 5, 50 * row, size) for row in range(count)]
    boxes = [mask.box for mask in masks]
    return Instances(boxes, [0.5] * count, [0] * count, masks, (name,), size, source)


def test_a_notebook_gets_a_small_overlay_and_the_first_rows():
    page = objects(23, source=np.zeros((1200, 1800, 3), np.uint8))._repr_html_()
    overlay = Image.open(io.BytesIO(base64.b64decode(re.search('base64,(.*?)"', page)[1])))
    assert overlay.size == (900, 600) and np.asarray(overlay)[12, 7].max() > 40
    assert page.count("<td>1,200</td>") == 20 and "and 3 more" in page


def test_names_stay_text_and_a_lost_photo_costs_only_the_picture(tmp_path):
    page = objects(1, "<script>", tmp_path / "gone.jpg")._repr_html_()
    assert "&lt;script&gt;" in page and "<script" not in page and "<img" not in page
    assert "no objects" in objects(0)._repr_html_()
