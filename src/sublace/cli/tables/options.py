"""The values of the flags that say how a table is written."""

import shlex
from dataclasses import asdict, dataclass, replace

from sublace.base.errors import SublaceError

EXCEL = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
SEPARATORS = {"auto": None, "tab": "\t", "\\t": "\t", "whitespace": r"\s+", " ": r"\s+"}
"""What pandas is given for each named value of --sep. None lets it detect the separator."""
_GROUPINGS = (",", ".", "'", "space", "none")
_SWITCHES = {"header": ("--no-header", "--header"), "day_first": ("--month-first", "--day-first")}


@dataclass(frozen=True)
class ReadOptions:
    """The checked values of the reading flags, each None or empty if its flag was not given.

    `first | second` merges two sets of options, and the flags given in the second prevail.
    """

    sep: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str | None = None
    skip_rows: int | None = None
    sheet: str | None = None
    header: bool | None = None
    missing: tuple[str, ...] = ()
    day_first: bool | None = None

    def __post_init__(self) -> None:
        if self.sep is not None and self.sep not in SEPARATORS and len(self.sep.encode()) != 1:
            raise SublaceError(
                f"--sep {self.sep!r} is not known. Give one ASCII character, tab or whitespace."
            )
        if self.decimal not in (None, ".", ","):
            raise SublaceError(f"--decimal {self.decimal!r} is not known. Give . or , instead.")
        if self.thousands not in (None, *_GROUPINGS):
            raise SublaceError(
                f"--thousands {self.thousands!r} is not known. Give one of {' '.join(_GROUPINGS)}."
            )
        if self.thousands == self.point:
            raise SublaceError(
                f"{self.point!r} cannot mark both thousands and decimals. Pass the other mark as "
                "--decimal."
            )
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise SublaceError(
                f"--encoding {self.encoding!r} is not known. Try utf-8, cp1252 or utf-16."
            ) from None

    @property
    def point(self) -> str:
        """The decimal mark in force, which is a full stop by default."""
        return self.decimal or "."

    def flags(self) -> str:
        """Return the given options as they would be typed on a command line."""
        words = []
        for name, value in asdict(self).items():
            if isinstance(value, bool):
                words.append(_SWITCHES[name][value])
            elif value is not None:
                for each in value if isinstance(value, tuple) else [value]:
                    typed = f"'{each}'" if each in (",", ".") else shlex.quote(str(each))
                    words.append(f"--{name.replace('_', '-')} {typed}")
        return " ".join(words)

    def drop_overridden(self, given: "ReadOptions") -> "ReadOptions":
        """Return these options without those that `given` overrides."""
        overridden = set(given._list_given())
        if given.decimal or given.thousands:  # the two marks only make sense together
            overridden |= {"decimal", "thousands"}
        return ReadOptions(**{n: v for n, v in asdict(self).items() if n not in overridden})

    def __or__(self, other: "ReadOptions") -> "ReadOptions":
        return replace(self, **{name: getattr(other, name) for name in other._list_given()})

    def _list_given(self) -> list[str]:
        """Return the names of the options whose flags were given."""
        return [name for name, value in asdict(self).items() if value not in (None, ())]
