"""Tables in the docs that a benchmark writes, each between `<!-- NAME -->` and `<!-- end -->`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def filled(page: str, blocks: Mapping[str, str]) -> str:
    """`page` with these blocks replaced, where it has them."""

    def replace(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{blocks[match[1]]}\n<!-- end -->" if match[1] in blocks else match[0]

    return re.sub(r"<!-- (?!end )([\w ]+) -->\n.*?<!-- end -->", replace, page, flags=re.DOTALL)
