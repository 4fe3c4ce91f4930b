"""Tables with a row for each entry of each site."""

import html
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ppl.common.optional import import_extra
from ppl.infer.posterior.structure import Structure
from ppl.ops.stats import bulk_ess, quantile, rank_normalized_r_hat
from ppl.poutine.labels import as_texts

_ROWS_SHOWN = 12  # Of one site.
_STYLES = {"shift": ".2f", "ratio": ".2f", "r_hat": ".2f", "n_eff": ".0f"}


def entry_names(name: str, structure: Structure, shape: Sequence[int] | None = None) -> list[str]:
    """Names such as ``level[Aitkin]`` and ``beta[0]``, in the order of the flattened value."""
    shape = structure.sites[name].shape if shape is None else shape
    axes = [as_texts(labels) for _, labels in structure.axes(name, shape).values()]
    indices = (", ".join(index) for index in itertools.product(*axes))
    return [f"{name}[{index}]" if axes else name for index in indices]


class Table(Mapping[str, dict[str, float]]):
    """Maps an entry's name to its row, as in ``table["level[Aitkin]"]["sd"]``.

    It prints in a terminal and in a notebook, where a long site shows its first and last rows.
    """

    _is_whole = False

    def __init__(self, columns: Sequence[str], caption: str = "") -> None:
        self.columns, self.caption = tuple(columns), caption
        self._rows: dict[str, list[float]] = {}
        self._sites: list[list[str]] = []

    def _add(self, names: list[str], columns: Sequence[Tensor]) -> None:
        self._sites.append([])
        for name, row in zip(names, torch.stack([*columns], -1).tolist(), strict=True):
            while name in self._rows:  # A site may be named like another's entry.
                name += "'"
            self._rows[name] = row
            self._sites[-1].append(name)

    def __getitem__(self, name: str) -> dict[str, float]:
        return dict(zip(self.columns, self._rows[name], strict=True))

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def to_dataframe(self) -> Any:
        """All the rows, as a pandas DataFrame."""
        pandas = import_extra("pandas", "arviz")
        return pandas.DataFrame(list(self._rows.values()), list(self._rows), list(self.columns))

    def _cells(self) -> list[list[str]]:
        lines, half = [["", *self.columns]], _ROWS_SHOWN // 2 - 1
        for names in self._sites:
            is_long = len(names) > _ROWS_SHOWN and not self._is_whole
            for position, name in enumerate(names[:half] + names[-half:] if is_long else names):
                if is_long and position == half:
                    lines.append([f"... {len(names) - 2 * half:,} more", *[""] * len(self.columns)])
                lines.append([name, *self._formatted(self[name])])
        return lines

    def _formatted(self, row: dict[str, float]) -> list[str]:
        """Shows a row to the digits that its sd makes meaningful."""
        sd = row.get("sd", math.nan)
        digits = max(1 - math.floor(math.log10(sd)), 0) if 1e-7 < sd < 1e9 else None
        cells = []
        for column, value in row.items():
            style = ".4g" if digits is None or abs(value) >= 1e12 else f".{digits}f"
            style = _STYLES.get(column, style)
            cells.append("" if math.isnan(value) and column != "mean" else format(value, style))
        return cells

    def __repr__(self) -> str:
        lines = self._cells()
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        text = [
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
            for name, *cells in lines
        ]
        return "\n".join(filter(None, [*text, self.caption]))

    def _repr_html_(self) -> str:
        header, *lines = ([html.escape(cell) for cell in line] for line in self._cells())
        head = "".join(f"<th>{cell}</th>" for cell in header)
        body = "".join(
            f"<tr><th>{name}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
            for name, *cells in lines
        )
        caption = f"<p>{html.escape(self.caption)}</p>" if self.caption else ""
        return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{caption}"


class PlainTable(Table):
    """Statistics by site and column, printed whole and to two decimals, as Pyro prints them."""

    _is_whole = True

    def __init__(self, statistics: Mapping[str, Mapping[str, Tensor]]) -> None:
        super().__init__(list(next(iter(statistics.values()), ())))
        for name, columns in statistics.items():
            names = entry_names(name, Structure({}, {}), columns["mean"].shape)
            flat = [column.reshape(-1).cpu().double() for column in columns.values()]
            self._add([name + x[len(name) :].replace(" ", "") for x in names], flat)

    def _formatted(self, row: dict[str, float]) -> list[str]:
        return [f"{value:.2f}" for value in row.values()]


def summarise(
    draws: Mapping[str, Tensor],
    points: Mapping[str, Tensor],
    structure: Structure,
    prob: float,
    caption: str,
    chains: int = 0,
) -> Table:
    """The mean, sd and central interval of ``draws``, and the values of point estimates.

    Draws of ``chains`` that lie end to end also get their effective number and R-hat.
    """
    if not 0 < prob < 1:
        raise ValueError(f"prob is the mass of the interval, between 0 and 1, but got {prob!r}.")
    ends = [(1 - prob) / 2, (1 + prob) / 2]
    checks = {"n_eff": bulk_ess, "r_hat": rank_normalized_r_hat} if chains else {}
    table = Table(["mean", "sd", *(f"{100 * end:.4g}%" for end in ends), *checks], caption)
    for name, values in draws.items():
        flat = values.reshape(len(values), -1).cpu().double()
        names = entry_names(name, structure, values.shape[1:])
        if names:
            checked = [check(flat.unflatten(0, (chains, -1))) for check in checks.values()]
            table._add(names, [flat.mean(0), flat.std(0), *quantile(flat, ends), *checked])
    for name, value in points.items():
        flat = value.reshape(-1).cpu().double()
        blanks = [flat * math.nan] * (len(table.columns) - 1)
        table._add(entry_names(name, structure, value.shape), [flat, *blanks])
    return table


class Comparison(Table):
    """A fit beside NUTS. ``shift`` is the gap between the means in NUTS's sds, and ``ratio`` is
    the fit's sd over NUTS's.
    """

    agrees: bool
    """Whether each mean is within 0.25 sd and each sd within 25%, and NUTS saw no problem."""

    def __init__(
        self,
        own: Mapping[str, Tensor],
        nuts: Mapping[str, Tensor],
        structure: Structure,
        problems: str,
    ) -> None:
        super().__init__(["mean", "NUTS mean", "sd", "NUTS sd", "shift", "ratio"])
        for name in (name for name in own if name in nuts):
            ours, theirs = (x[name].reshape(len(x[name]), -1).cpu().double() for x in (own, nuts))
            means, sds = (ours.mean(0), theirs.mean(0)), (ours.std(0), theirs.std(0))
            shift = ((means[0] - means[1]) / sds[1]).where(means[0] != means[1], 0)
            ratio = (sds[0] / sds[1]).where(sds[0] != sds[1], 1)
            self._add(entry_names(name, structure), [*means, *sds, shift, ratio])
        off = [
            name
            for name, row in self.items()
            if not (abs(row["shift"]) <= 0.25 and abs(row["ratio"] - 1) <= 0.25)
        ]
        self.agrees = not (off or problems)
        self.caption = "Each mean is within 0.25 sd of NUTS's, and each sd within 25%."
        if off:
            more = f" and {len(off) - 5} more" if len(off) > 5 else ""
            self.caption = f"The fit differs from NUTS at {', '.join(off[:5])}{more}."
        if problems:
            self.caption += f"\nNUTS itself is in doubt. {problems}"
