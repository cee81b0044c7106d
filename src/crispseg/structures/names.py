"""Telling when two spellings name one class."""

import re
import unicodedata

# Other spellings of COCO's names, mostly PASCAL VOC's.
_SPELLINGS = {
    "aeroplane": "airplane",
    "hairdryer": "hairdrier",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
}


def name_key(name: str) -> str:
    """The same for names that differ only in case, separators or Unicode form."""
    plain = re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", name).casefold())
    return _SPELLINGS.get(plain, plain)
