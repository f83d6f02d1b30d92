"""Prepares predictions for a CSV file that a spreadsheet will open."""

import numpy as np
import pandas as pd

_DIGITS = 3
_FORMULA = r"(?![-+]\d*[.,]?\d+$)[-+=@\uff0b\uff0d\uff1d\uff20]"


def round_to_uncertainty(frame: pd.DataFrame) -> pd.DataFrame:
    """Round one target's output table to the digits that mean something.

    A prediction and its interval end at the third digit of the row's uncertainty. A standard
    deviation or an information keeps three digits of its own, and a probability four.
    """
    rounded = frame.copy()
    for name, values in frame.select_dtypes("number").items():
        size, digits = values, _DIGITS + name.startswith("probability_")
        if name in ("prediction", "lower", "upper"):
            # A heavy tail leaves the interval far narrower than the deviation, and a bound at zero
            # can leave it no width at all.
            deviation = np.hypot(frame.epistemic, frame.aleatoric)
            half = (frame.upper - frame.lower) / 2
            size = half.clip(upper=deviation).where(half > 0, deviation / 100)
        leading = np.floor(np.log10(np.nan_to_num(size).clip(min=np.finfo(float).tiny)))
        places = (digits - 1 - leading).astype(int).tolist()
        # Python's round, unlike NumPy's, gives the float that prints shortest. Zero loses its sign.
        rounded[name] = [round(*pair) + 0.0 for pair in zip(values.tolist(), places, strict=True)]
    return rounded


def escape_formulas(frame: pd.DataFrame) -> pd.DataFrame:
    """Put an apostrophe before any cell or name that a spreadsheet would run as a formula."""

    def escape(texts: pd.Series) -> pd.Series:
        # The csv module leaves a lone carriage return unquoted, which would end the row.
        texts = texts.astype(object).str.replace("\r\n?", "\n", regex=True)
        return texts.str.replace(f"^(?={_FORMULA})", "'", regex=True)

    for name in frame.columns.difference(frame.select_dtypes("number").columns):
        frame[name] = escape(frame[name])
    return frame.set_axis(escape(frame.columns.to_series()), axis=1)
