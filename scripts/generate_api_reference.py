"""Generation of docs/api.md from the docstrings of the public API. `make api-reference` runs this script."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]

_FUNCTION_NAMES = (
    "probe",
    "probe_responses",
    "probe_targets",
    "scan",
    "extract",
    "fit_probes",
    "compare",
    "depth_points",
    "load",
    "load_probe",
)
_CLASS_PATHS = ("Result", "Predictor", "Comparison", "inference.monitor.TokenMonitor", "ProbingError")
_INTERNAL_METHODS = {"TokenMonitor.register_hooks"}
_HEADER = """\
<!-- Generated from the docstrings by `make api-reference`. Do not edit. -->

# API reference

[Python](python.md) is the tutorial. [Output files](outputs.md) describes the files that this page mentions.
"""


def render_api_reference() -> str:
    """Return the content of docs/api.md. The source is parsed and not imported, so torch is not loaded."""
    package = griffe.load("probing", search_paths=[ROOT / "src"], allow_inspection=False)
    functions = {name: package[name] for name in _FUNCTION_NAMES}
    classes = {package[path].name: package[path] for path in _CLASS_PATHS}
    index = [
        f"| `{name}` | {item.docstring.value.splitlines()[0]} |" for name, item in {**functions, **classes}.items()
    ]
    blocks = ["\n".join(["| Name | Summary |", "|---|---|", *index]), "## Functions"]
    for name, function in functions.items():
        blocks += [f"### {name}", *_render_member(function, prefix="probing.")]
    linked_names = [*functions, *classes]
    for class_name, api_class in classes.items():
        blocks += [f"## {class_name}", *_render_docstring(api_class)]
        for name, member in _get_public_members(api_class, classes).items():
            blocks += [f"### {name}", *_render_member(member)]
            linked_names.append(name)
    return "\n".join([_HEADER, *(f"{_add_links(block, linked_names)}\n" for block in blocks)])


def _get_public_members(api_class: griffe.Class, class_names: Iterable[str]) -> dict[str, griffe.Object]:
    """Return the properties and then the methods, except those inherited from one of `class_names`."""
    owners = [api_class, *(base for base in api_class.mro() if base.name not in class_names)]
    members = {
        f"{api_class.name}.{name}": member
        for owner in owners
        for name, member in owner.members.items()
        if not name.startswith("_") and (member.is_function or "property" in member.labels)
    }
    names = sorted(
        (name for name in members if name not in _INTERNAL_METHODS), key=lambda key: members[key].is_function
    )
    return {name: members[name] for name in names}


def _render_member(member: griffe.Object, prefix: str = "") -> Iterator[str]:
    if member.is_function:
        yield f"```python\n{_format_signature(prefix + member.name, member.parameters)}\n```"
    yield from _render_docstring(member)


def _format_signature(name: str, parameters: griffe.Parameters) -> str:
    """Format a signature without `self` and without annotations, whose aliases the descriptions spell out."""
    arguments = []
    for parameter in parameters:
        if parameter.kind is griffe.ParameterKind.keyword_only and "*" not in arguments:
            arguments.append("*")
        if parameter.kind is griffe.ParameterKind.var_keyword:
            arguments.append(f"**{parameter.name}")
        elif parameter.name != "self":
            arguments.append(parameter.name if parameter.default is None else f"{parameter.name}={parameter.default}")
    return f"{name}({', '.join(arguments)})".replace("'", '"')


def _render_docstring(item: griffe.Object) -> Iterator[str]:
    """Yield a Markdown block per section. A class's `Args` are omitted, because the functions create the instances."""
    sections = item.docstring.parse("google", returns_multiple_items=False, returns_named_value=False)
    for section in sorted(sections, key=lambda section: section.title == "Example"):
        match section.kind.value:
            case "text":
                yield section.value
            case "parameters" if item.is_class:
                pass
            case "parameters" | "attributes":
                entries = (f"- `{entry.name}`: {entry.description}".replace("\n", "\n  ") for entry in section.value)
                yield f"**{section.kind.value.capitalize()}:**"
                yield "\n".join(entries).replace("\n  \n", "\n")
            case "returns" if isinstance(section.value[0].annotation, str):
                raise ValueError(f"Remove the colon from the first line of `Returns` in {item.path}. It marks a type.")
            case "returns":
                yield f"**Returns:** {section.value[0].description}"
            case "raises":
                yield from (f"**Raises `{entry.annotation}`:** {entry.description}" for entry in section.value)
            case "admonition" if section.title == "Example":
                yield f"**Example:**\n\n```python\n{section.value.description}\n```"
            case kind:
                raise ValueError(f"The docstring of {item.path} has a section of the unsupported kind {kind!r}.")


def _add_links(block: str, names: Iterable[str]) -> str:
    """Link each of `names` that is in backticks to its heading, and each path in docs/ to its page."""
    pattern = rf"`(?:probing\.)?({'|'.join(map(re.escape, names))})`(?!:\*\*)"
    block = re.sub(pattern, lambda match: f"[{match[0]}](#{match[1].lower().replace('.', '')})", block)
    return re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", block)


if __name__ == "__main__":
    (ROOT / "docs/api.md").write_text(render_api_reference(), encoding="utf-8")
