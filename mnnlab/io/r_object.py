"""An `.rds` file as a tree of R objects that are converted on demand."""

import struct
import warnings
from compression import bz2, gzip, lzma, zstd
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from rdata.parser import DEFAULT_ALTREP_MAP, RObject, RObjectType as Type
from rdata.parser._parser import parse_r_object_info
from rdata.parser._xdr import ParserXDR

from mnnlab.errors import InputError

_OPENERS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZ": bz2.open,
    b"\xfd7": lzma.open,
    b"\x28\xb5": zstd.open,
}
# Type codes of R's serialize.c.
_BCODESXP = 21
_WEAKREFSXP = 23
_RAWSXP = 24
_PERSISTSXP = 247
_PACKAGESXP = 248
_BASENAMESPACE_SXP = 250
_UNBOUNDVALUE_SXP = 252
_SKIPPED_TYPES = (
    _BCODESXP, _WEAKREFSXP, _RAWSXP, _PERSISTSXP, _PACKAGESXP, _BASENAMESPACE_SXP,
    _UNBOUNDVALUE_SXP,
)  # fmt: skip
# Type codes within byte code: references, and pairlists or calls.
_BCREPREF = 243
_BCREPDEF = 244
_CALL_TYPES = (2, 6)
_CALL_TYPES_WITH_ATTRIBUTES = (239, 240)
_HAS_ATTRIBUTES_FLAG = 512


def _expand_integer_sequence(state: RObject) -> tuple[Any, np.ndarray]:
    """Expand a compact sequence. rdata 1.1 drops the last two elements of one such as 8:1."""
    length, start, step = map(int, state.value)
    info, _ = DEFAULT_ALTREP_MAP[b"compact_intseq"](state)
    return info, start + step * np.arange(length, dtype=np.int32)


_ALTREP_MAP = {**DEFAULT_ALTREP_MAP, b"compact_intseq": _expand_integer_sequence}


class _Parser(ParserXDR):
    """A parser that skips the types that rdata lacks. They occur in Seurat's command log."""

    def parse_R_object(self, reference_list: Any = None, *_: Any, **__: Any) -> RObject:
        references = [] if reference_list is None else reference_list
        (flags,) = struct.unpack(">i", self.file.read(4))
        type_code = flags & 255
        if type_code not in _SKIPPED_TYPES:
            self.file.seek(-4, 1)
            return super().parse_R_object(references)
        null = RObject(parse_r_object_info(Type.NILVALUE.value), None, None)
        if type_code == _BCODESXP:
            self.parse_int()
            self._skip_byte_code(references)
        elif type_code == _RAWSXP:
            self.file.seek(self.parse_int(), 1)
        elif type_code in (_PERSISTSXP, _PACKAGESXP):
            self.parse_int()
            self._parse_vector_value(references)
        if type_code in (_WEAKREFSXP, _PERSISTSXP, _PACKAGESXP):
            references.append(null)
        if flags & _HAS_ATTRIBUTES_FLAG:
            self.parse_R_object(references)
        return null

    def _skip_byte_code(self, references: list[RObject]) -> None:
        self.parse_R_object(references)
        for _ in range(self.parse_int()):
            self._skip_constant(references)

    def _skip_constant(self, references: list[RObject]) -> None:
        type_code = self.parse_int()
        if type_code == _BCREPDEF:
            self.parse_int()  # the reference's index
            type_code = self.parse_int()
        if type_code == _BCODESXP:
            self._skip_byte_code(references)
        elif type_code == _BCREPREF:
            self.parse_int()
        elif type_code in _CALL_TYPES + _CALL_TYPES_WITH_ATTRIBUTES:
            for _ in range(1 + (type_code in _CALL_TYPES_WITH_ATTRIBUTES)):
                self.parse_R_object(references)
            self._skip_constant(references)
            self._skip_constant(references)
        else:
            self.parse_R_object(references)


class RNode:
    """An R object. `node["name"]` is a slot or attribute, and NULL is falsy."""

    def __init__(self, stored: RObject | None) -> None:
        self.stored: Any = (stored.referenced_object or stored) if stored else None

    @classmethod
    def from_file(cls, path: Path) -> RNode:
        with path.open("rb") as stream:
            opener = _OPENERS.get(stream.read(2), open)
        with opener(path, "rb") as stream:
            if stream.read(2) != b"X\n":
                raise InputError(
                    f"{path.name} is not an R serialization. Write it with saveRDS(x, file)."
                )
            with warnings.catch_warnings(action="ignore"):
                parser = _Parser(
                    stream.read(), expand_altrep=True, altrep_constructor_dict=_ALTREP_MAP
                )
                return cls(parser.parse_all().object)

    def __bool__(self) -> bool:
        # A slot that is NULL holds a symbol.
        return self.stored is not None and self.stored.info.type not in (Type.NILVALUE, Type.SYM)

    def __getitem__(self, name: str) -> RNode:
        return self._attributes.get(name, NULL)

    @cached_property
    def _attributes(self) -> dict[str, RNode]:
        return RNode(self.stored.attributes).items if self else {}

    @property
    def slot_names(self) -> set[str]:
        return set(self._attributes)

    @property
    def is_list(self) -> bool:
        return bool(self) and self.stored.info.type == Type.VEC

    def is_a(self, *class_names: str) -> bool:
        return not set(class_names).isdisjoint(self["class"].values)

    @cached_property
    def items(self) -> dict[str, RNode]:
        """The elements of a list, environment or pairlist, by name or else by position."""
        object_type = self.stored.info.type if self else None
        if object_type == Type.VEC:
            elements = self.stored.value
            names = self["names"].values if self["names"] else range(len(elements))
            pairs = zip(names, elements, strict=True)
            return {str(name): RNode(element) for name, element in pairs}
        if object_type == Type.ENV:
            buckets = RNode(self.stored.value.hash_table).items.values()
            pairlists = [RNode(self.stored.value.frame), *buckets]
            return {name: value for pairlist in pairlists for name, value in pairlist.items.items()}
        items = {}
        node = self
        while node and object_type == Type.LIST:
            head, tail = node.stored.value
            items[_decode_string(RNode(node.stored.tag).stored.value)] = RNode(head)
            node = RNode(tail)
        return items

    @cached_property
    def values(self) -> Any:
        """A vector's strings, or its numbers masked where NA. Empty for any other object."""
        if self and self.stored.info.type == Type.STR:
            return np.array([_decode_string(string) for string in self.stored.value], object)
        if self and isinstance(self.stored.value, np.ndarray):
            return self.stored.value
        return np.empty(0)


NULL = RNode(None)


def _decode_string(string: RObject) -> Any:
    """Decode an R `CHARSXP`. NA gives `None`."""
    if string.value is None:
        return None
    is_latin1 = string.info.gp & 4
    return string.value.decode("latin-1" if is_latin1 else "utf-8", "replace")
