"""Every public call documents its parameters and its return value."""

import inspect
import re
from annotationlib import Format

import pytest

import mnnlab

PUBLIC_FUNCTIONS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (mnnlab, mnnlab.pl, mnnlab.show, mnnlab.datasets)
    for name in module.__all__
    if inspect.isfunction(getattr(module, name))
}


def parse_sections(function):
    _, *headings_and_bodies = re.split(
        r"^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(function), flags=re.M
    )
    return dict(zip(headings_and_bodies[::2], headings_and_bodies[1::2], strict=True))


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_docstring_lists_parameters_and_return_value(name):
    function = PUBLIC_FUNCTIONS[name]
    sections = parse_sections(function)
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters
    entries = re.findall(r"^\S[^:\n]*", sections.get("Parameters", ""), flags=re.M)
    assert set(re.findall(r"\w+", " ".join(entries))) == set(parameters)
    assert "Returns" in sections or "Yields" in sections
