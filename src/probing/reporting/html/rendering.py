"""The Jinja environment for single-file HTML pages that work offline."""

import base64

from jinja2 import Environment, PackageLoader, StrictUndefined

from probing.reporting.html import components, embedding
from probing.reporting.text import formatting
from probing.reporting.text.glossary import select_definitions

_environment = Environment(
    loader=PackageLoader("probing.reporting"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.globals.update(
    embed_bytes=embedding.embed_bytes,
    embed_chart=embedding.embed_chart,
    embed_json=embedding.embed_json,
    hash_script=embedding.hash_script,
    read_static_files=embedding.read_static_files,
    select_definitions=select_definitions,
    to_element_id=components.to_element_id,
    describe_position=formatting.describe_position,
)
_environment.filters["to_data_url"] = lambda png: f"data:image/png;base64,{base64.b64encode(png).decode()}"


def render_page(template_name: str, **context: object) -> str:
    """Render a template from the templates directory. An undefined variable raises an error."""
    return _environment.get_template(template_name).render(context)
