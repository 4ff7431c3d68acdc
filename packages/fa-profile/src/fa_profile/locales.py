"""Numbers as ncu writes them in any locale: 1,420,640.5 or 1.420.640,5 or 1 420 640,5."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Literal

DecimalMark = Literal["point", "comma"]


def _number_pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    group = f"[{grouping} \u00a0\u202f'\u2019]"
    # India groups by two, all but the last three digits.
    whole = rf"\d{{1,30}}|[1-9]\d{{0,2}}(?:{group}\d{{2,3}}){{0,9}}{group}\d{{3}}"
    return re.compile(rf"({whole})(?:[{decimal}](\d{{1,30}}))?([eE][+-]?\d\d?)?", re.ASCII)


_PATTERNS: dict[DecimalMark, re.Pattern[str]] = {
    "point": _number_pattern(".", ","),
    "comma": _number_pattern(",", "."),
}


@lru_cache(maxsize=1 << 14)
def readings(text: str, scale: int = 1) -> dict[DecimalMark, float]:
    """The value of `text`, times `scale`, under each convention that it fits."""
    values: dict[DecimalMark, float] = {}
    for mark, pattern in _PATTERNS.items():
        if number := pattern.fullmatch(text):
            whole = "".join(filter(str.isdigit, number[1]))
            exact = Decimal(f"{whole}.{number[2] or 0}{number[3] or ''}") * scale
            values[mark] = int(exact) if exact == int(exact) else float(exact)
    return values
