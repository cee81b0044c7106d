"""What a horizontal flip does to classes that name a side, such as `left_door`."""

import re
from collections.abc import Sequence

from crispseg.structures.names import name_key

_SIDES = (
    *(("left", "right"), ("links", "rechts"), ("linke", "rechte"), ("linker", "rechter")),
    *(("gauche", "droit"), ("gauche", "droite"), ("izquierdo", "derecho")),
    *(("izquierda", "derecha"), ("esquerdo", "direito"), ("esquerda", "direita")),
    *(("sinistro", "destro"), ("sinistra", "destra"), ("左", "右"), ("왼", "오른")),
)
_AMBIGUOUS_SIDES = (
    ("l", "r"),
    ("lh", "rh"),
    ("lt", "rt"),
    ("fl", "fr"),
    ("rl", "rr"),
    ("좌", "우"),
)
"""These name a side only if the class of the other side exists."""
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|.")


def get_flipped_labels(classes: Sequence[str]) -> list[int | None]:
    """Return each class's label after a flip; None if its opposite side is not a class."""
    labels = {name_key(name): label for label, name in enumerate(classes)}
    flipped_labels: list[int | None] = []
    for label, name in enumerate(classes):
        words = [word.casefold() for word in _WORD.findall(name)]
        candidates = [_swap_sides(words, pair) for pair in _SIDES]
        has_side = any(candidate != words for candidate in candidates)
        for pair in (*_SIDES, *_AMBIGUOUS_SIDES):
            # In an alphabet, L and R are letters. A full word may lack a separator: `leftdoor`.
            if pair not in _SIDES and len(words) > 1:
                candidates.append(_swap_sides(words, pair))
            elif pair in _SIDES:
                candidates.append(
                    _swap_sides(re.split(f"({'|'.join(pair)})", name_key(name)), pair)
                )
        keys = (name_key("".join(candidate)) for candidate in candidates)
        opposites = [labels[key] for key in keys if key in labels and key != name_key(name)]
        flipped_labels.append(opposites[0] if opposites else None if has_side else label)
    return flipped_labels


def _swap_sides(words: list[str], pair: tuple[str, str]) -> list[str]:
    opposites = dict([pair, pair[::-1]])
    return [opposites.get(word, word) for word in words]
