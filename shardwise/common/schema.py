"""Frozen, validated records, whose validation failures are `InputError`s."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ByteSize, ConfigDict, ValidationError

from shardwise.common.errors import InputError

Location = tuple[str | int, ...]

#: A count of bytes, given as a number or as text such as "40GiB".
if TYPE_CHECKING:
    Bytes = int
else:
    Bytes = Annotated[ByteSize, AfterValidator(int)]


def dotted(location: Location) -> str:
    return ".".join(map(str, location))


def describe(error: ValidationError, where: Callable[[Location], str] = dotted) -> str:
    """The first fault in `error`, placed by `where`."""
    fault = error.errors()[0]
    place = where(fault["loc"])
    message = fault["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message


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
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, data: object, where: Callable[[Location], str] = dotted) -> Self:
        """Validate `data` from a file. `where` turns a field's location into words."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise InputError(describe(error, where)) from None

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed."""
        return type(self)(**{**dict(self), **changes})
