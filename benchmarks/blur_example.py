"""Draw docs/blur.jpg: the example photo sharp, then blurred, without and with deblurring."""

from pathlib import Path

from PIL import Image

import crispseg
from crispseg.media import read_image
from crispseg.media.kernels import blurred, streak
from crispseg.model_folder import DETR
from crispseg.visualization.text import render_text

ROOT = Path(__file__).parents[1]
CAPTION = 44


def main() -> None:
    sharp = read_image(ROOT / "examples" / "coffee.jpg")
    soft, (height, width) = blurred(sharp, streak(31, 0)), sharp.shape[:2]
    panels = {
        "Sharp": crispseg.load().predict(sharp),
        "Blurred, without deblurring": crispseg.load(detector=DETR).predict(soft),
        "Blurred, as by default": crispseg.load().predict(soft),
    }
    sheet = Image.new("RGB", (len(panels) * width, height + CAPTION), "white")
    for place, (caption, found) in enumerate(panels.items()):
        sheet.paste(found.draw(), (place * width, 0))
        sheet.paste("black", (place * width + 8, height + 4), render_text(caption, 26))
    sheet.save(ROOT / "docs" / "blur.jpg", quality=85)


if __name__ == "__main__":
    main()
