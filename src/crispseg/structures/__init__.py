"""The data model: masks, boxes and the objects found in one photo.

Pixels are RGB and sizes are (height, width). Pixel (row, column) covers the unit square from
(x, y) = (column, row), so a box of columns 2 to 4 and row 0 alone is (2, 0, 5, 1).
"""

from crispseg.structures.boxes import xywh_to_xyxy, xyxy_to_xywh
from crispseg.structures.instances import Instances
from crispseg.structures.mask import Mask

__all__ = ["Instances", "Mask", "xywh_to_xyxy", "xyxy_to_xywh"]
