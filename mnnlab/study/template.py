"""Templates: built-in or custom papermill notebooks, and the parameters that they declare."""

import ast
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from mnnlab.errors import InputError, build_unknown_name_error, format_names
from mnnlab.io.atomic import write_text

# The templates are inside the package in a wheel, and beside it in a checkout.
TEMPLATE_DIRECTORY = Path(__file__).parents[1] / "templates"
if not TEMPLATE_DIRECTORY.is_dir():
    TEMPLATE_DIRECTORY = Path(__file__).parents[2] / "templates"


class UnparsedValue(str):
    """An unquoted value from a study file or the command line, whose type is not yet known."""


def copy_template(name: str, path: str | os.PathLike[str]) -> Path:
    """Copy a built-in template to a new file, to edit and pass as the setting `template`.

    Parameters
    ----------
    name
        `"method"`, `"comparison"`, `"conditions"` or `"mapping"`.
    path
        Path of the new notebook. It must end in `.ipynb`, and must not exist.

    Returns
    -------
    Path of the copy.

    Raises
    ------
    InputError
        If `name` is unknown, or `path` exists or has another suffix.

    Examples
    --------
    >>> template = mnnlab.copy_template("method", "custom.ipynb")
    >>> mnnlab.report("cells.h5ad", batch_key="batch", template=template)
    """
    builtin_names = sorted(file.stem for file in TEMPLATE_DIRECTORY.glob("*.ipynb"))
    if name not in builtin_names:
        raise build_unknown_name_error("template", name, builtin_names)
    target = Path(path).expanduser()
    if target.exists() or target.suffix != ".ipynb":
        raise InputError(f"Cannot copy to {target}. Name a new file that ends in .ipynb.")
    write_text(target, (TEMPLATE_DIRECTORY / f"{name}.ipynb").read_text(encoding="utf-8"))
    return target


def is_builtin_cell(source: str) -> bool:
    """Return whether `source` is the unedited source of a cell in a built-in template."""
    return source in _load_builtin_sources()


@cache
def _load_builtin_sources() -> set[str]:
    return {
        "".join(cell["source"])
        for path in TEMPLATE_DIRECTORY.glob("*.ipynb")
        for cell in json.loads(path.read_bytes())["cells"]
    }


@dataclass(frozen=True)
class Template:
    """A notebook without outputs, and the defaults in its cell tagged `parameters`."""

    name: str
    notebook: dict[str, Any]
    defaults: dict[str, Any]

    @property
    def is_builtin(self) -> bool:
        """Whether every code cell is an unedited cell of a built-in template."""
        code_cells = (cell for cell in self.notebook["cells"] if cell["cell_type"] == "code")
        return all(is_builtin_cell("".join(cell["source"])) for cell in code_cells)

    @classmethod
    def from_file(cls, path: Path) -> Template:
        """Read the notebook at `path`, and discard its outputs."""
        try:
            notebook = json.loads(path.read_bytes())
            parameter_cells = [
                cell
                for cell in notebook["cells"]
                if "parameters" in cell["metadata"].get("tags", [])
            ]
            statements = ast.parse("".join(parameter_cells[0]["source"])).body
        except (ValueError, LookupError, TypeError, SyntaxError, IsADirectoryError) as error:
            raise InputError(
                f"{path.name} is not a notebook with plain Python in a cell tagged 'parameters'. "
                "Start from a copy: mnnlab template method mine.ipynb"
            ) from error
        for cell in notebook["cells"]:
            if cell["cell_type"] == "code":
                cell.update(outputs=[], execution_count=None)
        return cls(path.name, notebook, _parse_defaults(statements))

    @property
    def role(self) -> str:
        """`"comparison"` if it compares runs, and `"method"` if it makes a single report."""
        return "comparison" if "runs" in self.defaults else "method"

    @property
    def content(self) -> list[object]:
        """The fields of the cells that reports depend on, which executing does not change."""
        return [
            ("".join(cell["source"]), cell["metadata"].get("tags"), cell.get("attachments"))
            for cell in self.notebook["cells"]
        ]

    def require_parameters(self, names: list[str]) -> None:
        """Raise `InputError` unless the template declares all of `names`."""
        if missing_names := [name for name in names if name not in self.defaults]:
            raise InputError(
                f"{self.name} has no parameter {format_names(missing_names)}, so would ignore it. "
                "Add it to the cell tagged 'parameters'."
            )

    def filter_parameters(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return the `values` that the template declares, parsed to the types of their defaults."""
        return {
            name: _coerce_to_default_type(value, self.defaults[name])
            for name, value in values.items()
            if name in self.defaults
        }


def _parse_defaults(statements: list[ast.stmt]) -> dict[str, Any]:
    """Map each name that `statements` assign to its literal value, or else to `None`."""
    defaults: dict[str, Any] = {}
    for statement in statements:
        if isinstance(statement, ast.Assign):
            name = ast.unparse(statement.targets[0])
        elif isinstance(statement, ast.AnnAssign):
            name = ast.unparse(statement.target)
        else:
            continue
        defaults[name] = None
        with suppress(ValueError):
            defaults[name] = ast.literal_eval(statement.value or "None")
    return defaults


def _coerce_to_default_type(value: Any, default: Any) -> Any:
    """Parse each `UnparsedValue` in `value`, using the type of `default` where there is one."""
    if isinstance(value, dict):
        return {str(key): _coerce_to_default_type(item, None) for key, item in value.items()}
    if isinstance(default, list) and isinstance(value, UnparsedValue):
        value = [UnparsedValue(item.strip()) for item in value.split(",")]
    if isinstance(value, list):
        item_default = default[0] if isinstance(default, list) and default else None
        return [_coerce_to_default_type(item, item_default) for item in value]
    if not isinstance(value, UnparsedValue):
        return value
    if not isinstance(default, str):
        with suppress(ValueError):  # JSON, unlike YAML, does not convert `007` or `no`
            return json.loads(value.lower() if value in ("True", "False") else value)
        if isinstance(default, int | float):
            raise InputError(
                f"{str(value)!r} is not valid. Give a value like its default, {default}."
            )
    return str(value)
