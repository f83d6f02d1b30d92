"""A fitted table model, and its file."""

from dataclasses import asdict, dataclass
from pathlib import Path

from sublace.base import files
from sublace.base.errors import SublaceError
from sublace.cli.tables.options import ReadOptions
from sublace.cli.tables.predictor import Predictor

_METHOD = "table model"


@dataclass(frozen=True)
class Source:
    """How the training table was written, which is how later tables are read by default."""

    suffix: str
    """The suffix of its file, in lower case."""
    options: ReadOptions
    names: list[str]
    """The names of all its columns, in order."""

    def choose_options(self, path: Path) -> ReadOptions:
        """Return the fit's reading flags that apply to the table at `path`.

        Another kind of file has a layout of its own, so it inherits only the missing values.
        """
        same = path.suffix.lower() == self.suffix
        return self.options if same else ReadOptions(missing=self.options.missing)


@dataclass(frozen=True)
class TableModel:
    """A predictor for each target, and how the table that they were fitted to was written."""

    source: Source
    predictors: list[Predictor]
    tidy_output: bool = True
    """Whether predictions are rounded and follow the table's decimal mark.

    It is false for a file of the first release, whose output a script may rely on.
    """

    def save(self, path: Path) -> None:
        """Write the model to a safetensors file, with no pickle."""
        (first, tensors), *further = (predictor.encode() for predictor in self.predictors)
        header = {"method": _METHOD, "source": asdict(self.source), **first}
        header |= {"further": [each for each, _ in further], "tidy_output": self.tidy_output}
        for number, (_, own) in enumerate(further):
            tensors |= files.add_prefix(f"further/{number}", own)
        files.write(path, header, tensors)

    @classmethod
    def load(cls, path: Path) -> "TableModel":
        """Read a model that `save` wrote, refusing any other kind of file."""
        with files.open_checked(path) as (header, tensors):
            if header["method"] != _METHOD:
                raise SublaceError(
                    f"{path} holds a {header['method']}, not a {_METHOD}. Pass a file that "
                    "`sublace fit` wrote."
                )
            source, flags = header["source"], header["source"]["options"]
            options = ReadOptions(**flags | {"missing": tuple(flags["missing"])})
            further = (
                Predictor.decode(each, files.select_prefix(f"further/{number}", tensors))
                for number, each in enumerate(header.get("further", ()))
            )
            return cls(
                Source(source["suffix"], options, source["names"]),
                [Predictor.decode(header, tensors), *further],
                header.get("tidy_output", False),
            )
