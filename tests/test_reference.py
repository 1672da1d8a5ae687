"""docs/reference.md and the public docstrings match the code.

If a section of the page is outdated, the failure message contains the text to paste into it.
"""

import inspect
import re
import textwrap
from functools import cached_property
from pathlib import Path

import pytest
import typer
from annotationlib import Format

import heedmap
from heedmap.cli import cli

PAGE_PATH = Path(__file__).parents[1] / "docs" / "reference.md"
CALLBACKS_BY_COMMAND = {
    command.callback.__name__: command.callback for command in cli.registered_commands
}
OBJECTS_BY_NAME = {name: getattr(heedmap, name) for name in heedmap.__all__ if name != "nn"} | {
    f"nn.{name}": getattr(heedmap.nn, name) for name in heedmap.nn.__all__
}
INTERNAL_MEMBERS = {
    "Model": {
        "create_stores",
        "from_trained",
        "get_encoder_files",
        "get_identity",
        "serialize_weights",
    },
    "Results": {"copy_with_info"},
}
"""For these classes, every other method and property without a leading underscore is public."""

LAYER_METHODS = {"compute_loss", "forward", "of", "predict"}
"""The public methods of the classes in `heedmap.nn`."""


def read_sections():
    """Return a (name, text) pair for each section with a heading of the form ### `name`."""
    pattern = r"^### `([^`]+)`\n(.*?)(?=^#+ |\Z)"
    sections = re.findall(pattern, PAGE_PATH.read_text(), re.DOTALL | re.MULTILINE)
    return [(name, text.strip()) for name, text in sections]


def get_public_members(name):
    """Return the public methods and properties of an object, including inherited ones, by name."""
    cls = OBJECTS_BY_NAME[name]
    if not inspect.isclass(cls):
        return {}
    members = {}
    for member_name, member in inspect.getmembers(cls):
        function = member.fget if isinstance(member, property) else getattr(member, "func", member)
        if not inspect.isroutine(function) or member_name.startswith("_"):
            continue
        if not (getattr(function, "__module__", None) or "").startswith("heedmap."):
            continue
        if name in INTERNAL_MEMBERS:
            is_public = member_name not in INTERNAL_MEMBERS[name]
        else:
            is_public = name.startswith("nn.") and member_name in LAYER_METHODS
        if is_public:
            members[member_name] = member
    return members


def is_property(member):
    return isinstance(member, property | cached_property)


def is_exception(value):
    return inspect.isclass(value) and issubclass(value, Exception)


def get_parameters(function):
    signature = inspect.signature(function, annotation_format=Format.STRING)
    return [parameter for parameter in signature.parameters.values() if parameter.name != "self"]


def format_signature(name, function):
    """Return `name(parameters) -> result`, wrapped between parameters, without module names."""
    signature = inspect.signature(function, annotation_format=Format.STRING)
    signature = signature.replace(parameters=get_parameters(function))
    if inspect.isclass(function):
        signature = signature.replace(return_annotation=signature.empty)
    text = signature.format(max_width=0, quote_annotation_strings=False)
    text = re.sub(r"\b(collections\.abc|heedmap(\.[a-z_]+)+|pathlib|typing)\.", "", text)
    # `max_width=0` puts each parameter on one line. Non-breaking spaces keep it there.
    first_line, *other_lines = (line.strip().replace(" ", "\xa0") for line in text.splitlines())
    joined = f"{name}{first_line}{' '.join(other_lines)}".replace("( ", "(").replace(" )", ")")
    wrapped = textwrap.fill(joined, 100, subsequent_indent="    ", break_on_hyphens=False)
    return wrapped.replace("\xa0", " ")


def format_signature_block(name):
    value = OBJECTS_BY_NAME[name]
    if is_exception(value):
        lines = [f"class heedmap.{name}({value.__base__.__name__})"]
    else:
        prefix = "class " if inspect.isclass(value) else ""
        lines = [format_signature(f"{prefix}heedmap.{name}", value)]
    class_name = name.removeprefix("nn.")
    for member_name, member in get_public_members(name).items():
        if is_property(member):
            getter = member.fget if isinstance(member, property) else member.func
            result = inspect.signature(getter, annotation_format=Format.STRING).return_annotation
            lines.append(f"{class_name}.{member_name}: {result}")
        else:
            lines.append(format_signature(f"{class_name}.{member_name}", member))
    return "\n".join(["```text", *lines, "```"])


def format_option_row(parameter):
    cli_type, info = parameter.annotation.__origin__, parameter.annotation.__metadata__[0]
    type_name = re.sub(r"pathlib\.| \| None", "", inspect.formatannotation(cli_type))
    is_argument = isinstance(info, typer.models.ArgumentInfo)
    name = parameter.name.upper() if is_argument else f"--{parameter.name.replace('_', '-')}"
    description, _, default = info.help.partition(" Default: ")
    if parameter.default is parameter.empty:
        default = "required"
    elif parameter.default is False:
        default = "off"
    elif parameter.default is not None:
        default = f"`{parameter.default}`"
    row = f"| `{name}` | {type_name} | {default.removesuffix('.') or 'none'} | {description} |"
    return re.sub(r"(?<= )--[\w-]+", r"`\g<0>`", row)


def format_option_table(command):
    callback = CALLBACKS_BY_COMMAND[command]
    rows = map(format_option_row, inspect.signature(callback).parameters.values())
    header = ["| option | type | default | meaning |", "|---|---|---|---|"]
    return "\n".join([callback.__doc__, "", *header, *rows])


def format_generated_text(name):
    """Return the text that the section of `name` must start with. Prose may follow it."""
    if name in CALLBACKS_BY_COMMAND:
        return f"{format_option_table(name)}\n\n{format_signature_block(name)}"
    return format_signature_block(name)


def get_documented_names(docstring):
    """Return the names of the entries under `Args` and `Attributes`, such as `a, b: text`."""
    sections = re.findall(r"^(?:Args|Attributes):\n((?: .*\n?)+)", docstring or "", re.MULTILINE)
    entries = re.findall(r"^ {4}([*\w][*\w, ]*):", "".join(sections), re.MULTILINE)
    return {name.strip(" *") for entry in entries for name in entry.split(",")}


def list_public_callables():
    for name, value in OBJECTS_BY_NAME.items():
        if not is_exception(value):
            yield pytest.param(value, id=name)
        for member_name, member in get_public_members(name).items():
            if not is_property(member):
                yield pytest.param(member, id=f"{name}.{member_name}")


def test_reference_has_one_section_per_public_name():
    assert sorted(name for name, _ in read_sections()) == sorted(OBJECTS_BY_NAME)
    assert CALLBACKS_BY_COMMAND.keys() <= OBJECTS_BY_NAME.keys()


@pytest.mark.parametrize("name", OBJECTS_BY_NAME)
def test_reference_section_matches_code(name):
    actual = dict(read_sections()).get(name, "")
    expected = format_generated_text(name)
    if not actual.startswith(expected):
        message = f"docs/reference.md: start the section as follows.\n\n### `{name}`\n\n{expected}"
        pytest.fail(message, pytrace=False)


@pytest.mark.parametrize("function", list(list_public_callables()))
def test_docstring_documents_every_parameter(function):
    documented_names = get_documented_names(inspect.getdoc(function))
    if inspect.isclass(function):
        documented_names |= get_documented_names(inspect.getdoc(function.__init__))
    parameter_names = {parameter.name for parameter in get_parameters(function)}
    assert parameter_names - documented_names == set()


@pytest.mark.parametrize("command", CALLBACKS_BY_COMMAND)
def test_command_docstring_has_all_sections_and_no_other_parameter(command):
    function = OBJECTS_BY_NAME[command]
    docstring = inspect.getdoc(function)
    actual = re.findall(r"^(\w+):$", docstring, re.MULTILINE)
    assert actual == ["Args", "Returns", "Raises", "Example"]
    assert get_documented_names(docstring) == set(inspect.signature(function).parameters)
