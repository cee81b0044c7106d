"""HTML rendering with Jinja. Autoescaping keeps users' names from becoming markup."""

import base64
from functools import cache
from io import BytesIO
from typing import TYPE_CHECKING

from PIL import Image

from crispseg.errors import one_line

if TYPE_CHECKING:
    from jinja2 import Environment


def render_template(name: str, /, **context: object) -> str:
    """Render the template at the path `name`, relative to the crispseg package."""
    return _create_environment().get_template(name).render(context)


@cache
def _create_environment() -> Environment:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("crispseg", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=_escape_control_characters,
    )
    environment.filters |= {"data_url": _encode_data_url, "thousands": "{:,}".format}
    return environment


def _escape_control_characters(value: object) -> object:
    return value if hasattr(value, "__html__") else one_line(str(value))


def _encode_data_url(image: Image.Image) -> str:
    image.save(file := BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
