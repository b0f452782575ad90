"""The text that ends a study."""

import textwrap

from steprule.compare.reporting import tables, wording


def summary(results: wording.Results) -> str:
    if results["format"] == 1:
        scores, pairs = _aligned(tables.format1_scores(results)), _aligned(tables.pairs(results))
        return "\n\n".join([wording.format1_claim(results), scores, pairs])
    blocks = [
        wording.headline(results),
        textwrap.indent(results["answer"]["code"] or "", "    "),
        "\n".join(wording.reasons(results)),
        "\n".join(f"Caution: {line}" for line in wording.cautions(results)),
        _aligned(tables.ranked(results)),
        wording.scope(results),
    ]
    return "\n\n".join(filter(None, blocks))


def _aligned(rows: tables.Table) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
