"""The Bayesian network: its public calls and its file."""

import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from os import PathLike
from typing import Any, Literal, Self, overload

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sublace.base import files
from sublace.base.errors import SublaceError, one_of, positive_integer
from sublace.base.isolation import isolated
from sublace.graphical.autoencoders import Autoencoder
from sublace.graphical.choosing import choose_node
from sublace.graphical.codes import Codes
from sublace.graphical.columns import KINDS, Column, plain_column
from sublace.graphical.events import Events, PoissonProcess
from sublace.graphical.graph import refuse_unknown, sort_graph
from sublace.graphical.nodes import Node, join_features
from sublace.graphical.weighting import Sampler

_METHOD = "Bayesian network"
_FEWEST_ROWS = 10
# A query warns below this effective size, or below this share of its rows.
_LOW_SIZE, _LOW_SHARE = 100, 0.1
_LOW_ROW_SIZE = 3


class BayesianNetwork:
    """A directed graph over a table's columns, each of which has a posterior given its parents.

    A row's density is `p(x) = prod_j p(x_j | parents of j)`, where each factor is the predictive of
    a Laplace posterior (Wang and Yeung 2020). The evidence chooses each node's likelihood, and
    whether it is linear in its parents or a small network.

    Args:
        parents: Each column's parents. A column that is only named as a parent has none.
        kinds: What some columns are, where their values do not show it: `"continuous"`,
            `"categorical"`, `"poisson"` for counts, a `PoissonProcess` for lists of times, or an
            `Autoencoder` for arrays of raw data.

    Raises:
        SublaceError: If the graph has a cycle, or `kinds` names an unknown column or kind.

    Examples:
        >>> import numpy as np, pandas as pd
        >>> from sublace.graphical import BayesianNetwork
        >>> dose, noise = np.random.default_rng(0).normal(size=(2, 200))
        >>> frame = pd.DataFrame({"dose": dose, "effect": 2 * dose + noise})
        >>> network = BayesianNetwork({"effect": ["dose"]}).fit(frame)
        >>> round(network.sample(1000, do={"dose": 1.0})["effect"].mean())
        2
        >>> round(network.sample(1000, given={"effect": 5.0})["dose"].mean())
        2
        >>> network.log_prob(frame).shape
        (200,)
    """

    def __init__(
        self,
        parents: Mapping[str, Sequence[str]],
        *,
        kinds: Mapping[str, str | Autoencoder | PoissonProcess] | None = None,
    ) -> None:
        self._graph = sort_graph(parents)
        self._kinds = self._check_names("kinds", kinds)
        for name, kind in self._kinds.items():
            if not isinstance(kind, Autoencoder | PoissonProcess):
                one_of(f"kinds[{name!r}]", kind, KINDS)
        self._nodes: dict[str, Node] = {}  # in the order of the table's columns

    def __repr__(self) -> str:
        return f"BayesianNetwork({self._graph!r})"

    def fit(self, frame: pd.DataFrame, *, seed: int = 0) -> Self:
        """Fit each node to the rows in which it and its parents are present.

        Args:
            frame: A table with every column of the graph. Any other columns are ignored.
            seed: Seeds all that is random. The global random state is left alone.

        Returns:
            This network, in which the fit replaces any earlier one.

        Raises:
            SublaceError: If a column is absent or cannot be read, or a node has under ten rows.
        """
        self._check_frame(frame)
        with _isolated(seed):
            random = np.random.default_rng(seed)
            for name, parents in self._graph.items():
                _check_rows(name, int(frame[[name, *parents]].notna().all(axis=1).sum()))
            columns = {name: self._measure(frame[name]) for name in self._graph}
            present, values, nodes = {}, {}, {}
            for name, column in columns.items():
                read = column.read(frame[name])
                present[name], values[name] = ~read.isnan().all(1), column.propose(read, 1, random)
            for name, parents in self._graph.items():
                rows = torch.stack([present[each] for each in (name, *parents)]).all(0)
                _check_rows(name, int(rows.sum()))
                features = join_features([columns[each] for each in parents], values, len(frame))
                own = features[rows, 0], values[name][rows, 0]
                nodes[name] = choose_node(columns[name], *own, root=not parents)
        self._nodes = {name: nodes[name] for name in frame.columns if name in nodes}
        return self

    def sample(
        self,
        n: int,
        given: Mapping[str, Any] | None = None,
        do: Mapping[str, Any] | None = None,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Draw rows from the posterior predictive distribution, under observations and actions.

        Observed values weigh draws of their ancestors by their likelihood, and the rows are
        resampled from those. It warns if few draws carry the weight.

        Args:
            n: The number of rows.
            given: Values that were observed, by column. They inform causes as well as effects.
            do: Values that are set from outside, by column. That cuts the edges from their
                parents, so they inform only their effects.
            seed: Seeds the draws. The global random state is left alone.

        Returns:
            A table of equally weighted rows. Its `attrs["effective_sample_size"]` is the number of
                independent rows that they are worth, `n^2 / sum c^2`, where c counts the copies of
                each draw.

        Raises:
            SublaceError: If the network is not fitted, a column or a label is unknown, a column is
                both given and set, or a given value that must inform its parents is impossible.
        """
        count, nodes = positive_integer("n", n), self._fitted()
        given, do = self._check_names("given", given), self._check_names("do", do)
        if both := [name for name in given if name in do]:
            raise SublaceError(
                f"{both[0]!r} is in both given and do. Keep it in given if it was observed, and in "
                "do if it was set."
            )
        with _isolated(seed):
            sampler, known = Sampler(self._graph, nodes, np.random.default_rng(seed)), given | do
            read = {name: nodes[name].column.read_one(cell) for name, cell in known.items()}
            draws = sampler.sample(count, *({k: read[k] for k in each} for each in (given, do)))
            rows = pd.DataFrame(
                {
                    name: node.column.repeat(known[name], count)
                    if name in known
                    else node.column.write(draws.values[name][0], sampler.random)
                    for name, node in nodes.items()
                }
            )
        rows.attrs["effective_sample_size"] = float(draws.effective_size)
        if draws.pool_size < max(_LOW_SIZE, _LOW_SHARE * count):
            warnings.warn(
                f"The effective sample size is only {draws.effective_size:.0f} of {count} rows, "
                "because the given values are unlikely or pin their parents down tightly. The rows "
                "repeat a few draws, and may miss the answer. Give fewer or likelier values.",
                stacklevel=2,
            )
        return rows

    @overload
    def log_prob(
        self, frame: pd.DataFrame, *, by_column: Literal[False] = False, seed: int = 0
    ) -> pd.Series: ...
    @overload
    def log_prob(
        self, frame: pd.DataFrame, *, by_column: Literal[True], seed: int = 0
    ) -> pd.DataFrame: ...
    def log_prob(
        self, frame: pd.DataFrame, *, by_column: bool = False, seed: int = 0
    ) -> pd.Series | pd.DataFrame:
        """Return each row's log predictive density, which is low for an anomalous row.

        Missing cells are integrated out. A value that cannot occur, such as a label that the fit
        never saw, scores minus infinity with a warning.

        Args:
            frame: A table with every column of the graph.
            by_column: Whether to return each column's term, `log p(x_j | parents of j)`. A term far
                below its column's median shows which column is to blame.
            seed: Seeds the draws that integrate out a missing parent or an autoencoder's code.

        Returns:
            A series in nats, with the frame's index and for the columns' own units. With
                `by_column` it is a table whose rows sum to that, with NaN for a missing cell.

        Raises:
            SublaceError: If the network is not fitted, or a column is absent or cannot be read.
        """
        nodes = self._fitted()
        self._check_frame(frame)
        with _isolated(seed):
            read = {name: nodes[name].column.read(frame[name]) for name in self._graph}
            unknown = {name: nodes[name].column.unknown(each) for name, each in read.items()}
            read = {k: each.masked_fill(unknown[k][:, None], math.nan) for k, each in read.items()}
            terms, sizes = Sampler(self._graph, nodes, np.random.default_rng(seed)).score(read)
            terms[torch.stack(list(unknown.values()), 1)] = -math.inf
        table = pd.DataFrame(terms.numpy(), frame.index, list(self._graph))[list(nodes)]
        _warn_of_scores(frame, table, sizes)
        return table if by_column else table.sum(axis=1).rename("log_prob")

    def summary(self) -> str:
        """Describe each node in a line: its parents, its mechanism, its family and its rows."""
        nodes, lines = self._fitted(), []
        for name, parents in self._graph.items():
            node = nodes[name]
            form = "network" if node.mechanism.hidden else "linear" if parents else "root"
            title = f"{name} | {', '.join(parents)}" if parents else name
            lines.append(f"{title}: {form}, {node.family.describe()}, {node.rows} rows")
        return "\n".join(lines)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fitted network to one safetensors file, with no pickle, for `load` to open.

        Args:
            path: Where to write. A failure leaves an older file there whole.

        Raises:
            SublaceError: If the network is not fitted, a label is not text, a number or a boolean,
                or the file cannot be written.
        """
        with _isolated(0):
            entries = [node.encode() for node in self._fitted().values()]
        tensors: dict[str, Tensor] = {}
        for number, (_, own) in enumerate(entries):
            tensors |= files.add_prefix(f"nodes/{number}", own)
        kinds = {name: _encode_kind(kind) for name, kind in self._kinds.items()}
        header = {"method": _METHOD, "parents": self._graph, "kinds": kinds}
        files.write(path, header | {"nodes": [entry for entry, _ in entries]}, tensors)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Open a saved network, which samples and scores as the original did.

        Args:
            path: A file from `save`.

        Returns:
            The fitted network.

        Raises:
            SublaceError: If the file is unreadable or damaged, or holds something else.
        """
        with _isolated(0), files.open_checked(path) as (header, tensors):
            if header["method"] != _METHOD:
                raise SublaceError(
                    f"{path} holds a {header['method']}, not a {_METHOD}. Pass a file that "
                    "BayesianNetwork.save wrote."
                )
            kinds = {name: _decode_kind(saved) for name, saved in header["kinds"].items()}
            network = cls(header["parents"], kinds=kinds)
            network._graph = header["parents"]  # in the order in which the original draws
            for number, entry in enumerate(header["nodes"]):
                node = Node.decode((entry, files.select_prefix(f"nodes/{number}", tensors)))
                network._nodes[node.column.name] = node
        return network

    def _measure(self, cells: pd.Series) -> Column:
        """Return the column that reads these training cells."""
        kind = self._kinds.get(cells.name)
        if isinstance(kind, Autoencoder):
            return Codes.of(cells, kind)
        if isinstance(kind, PoissonProcess):
            return Events.of(cells, kind)
        return plain_column(cells, kind)

    def _fitted(self) -> dict[str, Node]:
        """Return the nodes, or raise the error that there are none yet."""
        if not self._nodes:
            raise SublaceError("This BayesianNetwork is not fitted. Call fit(frame) first.")
        return self._nodes

    def _check_names(self, argument: str, values: Mapping[str, Any] | None) -> dict[str, Any]:
        """Return an argument that maps columns of the graph to values as a new dictionary."""
        if values is not None and not isinstance(values, Mapping | pd.Series):
            raise SublaceError(
                f"{argument} must be a dictionary from columns to values, not {values!r:.60}."
            )
        own = {} if values is None else dict(values.items())
        refuse_unknown(argument, own, self._graph)
        return own

    def _check_frame(self, frame: pd.DataFrame) -> None:
        """Raise an error unless a table has each column of the graph once."""
        if not isinstance(frame, pd.DataFrame):
            raise SublaceError(
                f"frame is a {type(frame).__name__}. Pass a pandas DataFrame with the columns "
                f"{', '.join(map(repr, self._graph))}."
            )
        names = list(frame.columns)
        for name in self._graph:
            if name not in names:
                raise SublaceError(
                    f"The frame has no column {name!r}, which is in the graph. Add it, or correct "
                    f"the name. Its columns are {', '.join(map(repr, names[:20]))}."
                )
            if names.count(name) > 1:
                raise SublaceError(f"The frame has several columns {name!r}. Keep only one.")


def _isolated(seed: int) -> AbstractContextManager[None]:
    """Keep a call apart from the caller's global torch state. All the work is on the CPU."""
    return isolated(torch.device("cpu"), seed)


def _check_rows(name: str, count: int) -> None:
    """Raise an error if a node has too few complete rows to be fitted."""
    if count < _FEWEST_ROWS:
        raise SublaceError(
            f"Only {count} rows have {name!r} and all its parents, and a node needs "
            f"{_FEWEST_ROWS}. Add rows, or leave out a column that is mostly missing."
        )


def _warn_of_scores(frame: pd.DataFrame, terms: pd.DataFrame, sizes: Tensor) -> None:
    """Warn of cells that are impossible, and of rows whose missing cells few particles fit."""
    for name, impossible in (terms == -math.inf).items():
        if impossible.any():
            example = frame[name][impossible.to_numpy()].tolist()[0]
            warnings.warn(
                f"{name!r} has values that the fit gives no probability, such as {example!r:.60}. "
                f"Their rows, {impossible.sum()} in all, score minus infinity.",
                stacklevel=3,
            )
    if rough := int((sizes < _LOW_ROW_SIZE).sum()):
        warnings.warn(
            f"The effective sample size is under {_LOW_ROW_SIZE} for {rough} of the rows with "
            "missing cells, so their scores may be too low. They are anomalous, or their other "
            "cells pin the missing ones down tightly.",
            stacklevel=3,
        )


def _encode_kind(kind: str | Autoencoder | PoissonProcess) -> Any:
    """Return a value of `kinds` as JSON can hold it."""
    if isinstance(kind, PoissonProcess):
        return {"start": float(kind.start), "end": float(kind.end), "bins": kind.bins}
    return kind if isinstance(kind, str) else vars(kind)


def _decode_kind(saved: Any) -> str | Autoencoder | PoissonProcess:
    """Rebuild a value of `kinds` from what `_encode_kind` gave."""
    if isinstance(saved, str):
        return saved
    return PoissonProcess(**saved) if "bins" in saved else Autoencoder(**saved)
