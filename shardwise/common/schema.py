"""Frozen, validated records, whose validation failures are `InputError`s that read well."""

import types
import typing
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from shardwise.common import values
from shardwise.common.errors import InputError, suggest
from shardwise.common.units import parse_bytes, parse_few_bytes

Location = tuple[str | int, ...]
#: Turns a field's location into words, such as "tables.csv, line 3, rows".
Where = Callable[[Location], str]

#: A count of bytes, given as a number or as text such as "40GiB".
Bytes = Annotated[int, Field(ge=0, le=10**18), BeforeValidator(parse_bytes)]
#: The same, where a few bytes are plausible, so that a small number needs no unit.
FewBytes = Annotated[int, Field(ge=0, le=10**18), BeforeValidator(parse_few_bytes)]
#: Numbers that may be given with their unit: "2.5G", "15%", "30s" and "6ms".
Amount = Annotated[float, BeforeValidator(values.amount)]
Share = Annotated[float, BeforeValidator(values.share)]
Seconds = Annotated[float, BeforeValidator(values.seconds)]
Milliseconds = Annotated[float, BeforeValidator(values.milliseconds)]

_MESSAGES = {
    "missing": "a value is required. Add it.",
    "greater_than": "{value} is too small. Give a number above {gt:,g}.",
    "greater_than_equal": "{value} is too small. Give {ge:,g} or more.",
    "less_than": "{value} is too large. Give a number below {lt:,g}.",
    "less_than_equal": "{value} is too large. Give at most {le:,.0f}.",
    "finite_number": "{value} is not a finite number. Give one.",
    "int_from_float": "{value} is not a whole number. Give one.",
    "int_parsing_size": "{value} is too large. Give a smaller number.",
    "int_type": "{value} is not a whole number. Give one.",
    "float_type": "{value} is not a number. Give one.",
    "string_type": "{value} is not text. Put it in quotes.",
    "string_too_short": "it is empty. Fill it in.",
    "string_too_long": "{value} is too long. Keep it to {max_length} characters.",
    "too_short": "it has too few entries. Give at least {min_length}.",
    "too_long": "it has too many entries. The limit is {max_length:,}.",
    "model_type": "{value} is not a set of keys and values. Write it as `key: value` pairs.",
    "dict_type": "{value} is not a set of keys and values. Write it as `key: value` pairs.",
}


class UnknownKeyError(ValueError):
    """A key that a record does not have. It carries the key, so that its line can be found."""

    def __init__(self, key: object, known: list[str]) -> None:
        super().__init__(f"this key is not known. {suggest(str(key), known)}")
        self.key = str(key)


def dotted(location: Location) -> str:
    """Write a field's location with dots, such as `tables.3.rows`."""
    return ".".join(map(str, location))


def describe(error: ValidationError, where: Where = dotted) -> str:
    """Describe the first fault in `error`. `where` turns its location into words."""
    fault = error.errors()[0]
    location, context = fault["loc"], fault.get("ctx", {})
    if isinstance(cause := context.get("error"), UnknownKeyError):
        location += (cause.key,)
    if template := _MESSAGES.get(fault["type"]):
        message = template.format(value=values.shown(fault["input"]), **context)
    elif cause:
        message = str(cause)
    else:
        message = f"{values.shown(fault['input'])} is not valid. {fault['msg']}."
    place = where(location)
    return f"{place}: {message}" if place else message


def _unchanged(value: Any) -> Any:
    return value


def _reader(annotation: Any) -> Callable[[Any], Any]:
    """Return the function that reads a value of the annotated type as a person may type it."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        has_reader = any(isinstance(each, BeforeValidator) for each in arguments)
        return _unchanged if has_reader else _reader(arguments[0])
    if origin in (typing.Union, types.UnionType):
        read = _reader(arguments[0])
        return lambda value: None if value is None else read(value)
    if origin is tuple and arguments[-1] is Ellipsis:
        read, ranges = _reader(arguments[0]), arguments[0] in (int, NonNegativeInt)
        return lambda value: tuple(map(read, values.items(value, ranges)))
    if origin is Literal:
        return lambda value: values.choice(value, arguments, {})
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        names = [member.value for member in annotation]
        aliases = annotation.aliases() if hasattr(annotation, "aliases") else {}
        return lambda value: value if value in names else values.choice(value, names, aliases)
    return {int: values.count, float: values.fraction, bool: values.truth}.get(
        annotation, _unchanged
    )


@cache
def _field_reader(record: type[BaseModel], name: str) -> Callable[[Any], Any]:
    return _reader(typing.get_type_hints(record, include_extras=True)[name])


if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass as _RecordType
else:

    class _RecordType(type(BaseModel)):
        def __call__(cls, *args: Any, **fields: Any) -> Any:
            try:
                return super().__call__(*args, **fields)
            except ValidationError as error:
                raise InputError(f"{cls.__name__}: {describe(error)}") from None


class Record(BaseModel, metaclass=_RecordType):
    """Frozen data that checks its fields, and reads each as a person may have typed it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def known_keys(cls) -> list[str]:
        """Return the keys that a file or a call may give."""
        return list(cls.model_fields)

    @classmethod
    def arrange(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Turn the given keys into fields. Records that take extra keys override this."""
        return data

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, data: Any) -> Any:
        """Refuse unknown keys, and treat a value of None as a key that is left out."""
        if not isinstance(data, Mapping):
            return data
        known = cls.known_keys()
        for name in data:
            if name not in known:
                raise UnknownKeyError(name, known)
        return {name: value for name, value in cls.arrange(dict(data)).items() if value is not None}

    @field_validator("*", mode="before")
    @classmethod
    def _read_value(cls, value: Any, info: ValidationInfo) -> Any:
        return _field_reader(cls, info.field_name)(value)

    @classmethod
    def parse(cls, data: object, where: Where = dotted) -> Self:
        """Validate `data` from a file. `where` turns a field's location into words."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise InputError(describe(error, where)) from None

    def replace(self, **changes: Any) -> Self:
        """Make a copy with some fields changed.

        Args:
            **changes: The new values, by field. None puts a field back to its default.

        Returns:
            The validated copy.

        Raises:
            InputError: A field is not known, or the copy is not valid.
        """
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return type(self)(**{**fields, **changes})

    def to_data(self) -> dict[str, Any]:
        """Return plain values that `parse` reads back, without the fields at their defaults."""
        return self.model_dump(mode="json", exclude_defaults=True)
