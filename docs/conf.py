"""Sphinx configuration of the documentation site, which `make docs` builds without a network."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import mnnlab

project = "mnnlab"
release = mnnlab.__version__

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
]
exclude_patterns = ["_build"]
templates_path = ["_templates"]
default_role = "code"

# Headings get the anchors that GitHub gives them, so one link works in both.
myst_heading_anchors = 3
myst_enable_extensions = ["dollarmath"]

autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
napoleon_google_docstring = False
napoleon_use_ivar = True
napoleon_use_rtype = False
# Returns sections are prose, as in scanpy, and not numpydoc's list of names and types.
napoleon_custom_sections = ["Returns"]

html_theme = "furo"
html_title = f"mnnlab {release}"
html_show_copyright = False
html_copy_source = False
