"""The base class of parameter schemas, and translation of pydantic's errors."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from mnnlab.errors import InputError, build_unknown_name_error

PRECOMPUTED_PREFIX = "obsm:"  # a method name with this prefix refers to an existing embedding


def split_comma_separated(value: Any) -> Any:
    """Split a string at commas, and pass any other value through."""
    if not isinstance(value, str):
        return value
    return list(filter(None, map(str.strip, value.split(","))))


type Names = Annotated[list[str], BeforeValidator(split_comma_separated)]


class StrictModel(BaseModel):
    """An immutable model that rejects unknown fields. A field's docstring is its help text."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )


def validate_model[Model: BaseModel](model: type[Model], values: Any, description: str) -> Model:
    """Validate `values`, and raise `InputError` for the first problem.

    `description` names a field of `model` in the message, as in "study setting".
    """
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise _build_input_error(model, error, description) from None


def _build_input_error(model: Any, error: ValidationError, description: str) -> InputError:
    problems = error.errors()
    # A misspelled field also makes the intended one missing, so it is reported first.
    for problem in problems:
        if problem["type"] == "extra_forbidden":
            for field_name in problem["loc"][:-1]:
                model = model.model_fields[field_name].annotation
            return build_unknown_name_error(description, problem["loc"][-1], model.model_fields)

    problem = problems[0]
    name = ".".join(key for key in problem["loc"] if isinstance(key, str))
    if problem["type"] == "missing":
        return InputError(f"The {description} {name!r} is required.", parameter=name)
    reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
    prefix = f"The {description} {name}={problem['input']!r} is not valid. " if name else ""
    return InputError(f"{prefix}{reason}.", parameter=name or None)
