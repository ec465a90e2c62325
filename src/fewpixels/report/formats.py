"""Tables as Markdown and LaTeX. Every cell is escaped, so names stay text."""

import re
from collections.abc import Sequence

from fewpixels.core.errors import printable

Block = Sequence[Sequence[str]]
"""A header, and then rows."""

_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "`": r"\textasciigrave{}",
    "^": r"\textasciicircum{}",
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"${sign}$" for sign in "<>|"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},
}


def markdown_table(title: str, blocks: Sequence[Block], notes: Sequence[str]) -> str:
    paragraphs = [f"## {escape_markdown(title)}"]
    for block in blocks:
        header, *rows = (f"| {' | '.join(map(escape_markdown, row))} |" for row in block)
        paragraphs.append("\n".join([header, "|---" * len(block[0]) + "|", *rows]))
    return "\n\n".join([*paragraphs, *map(escape_markdown, notes)]) + "\n"


def latex_table(caption: str, blocks: Sequence[Block], notes: Sequence[str]) -> str:
    """One table environment, which needs the package graphicx."""
    lines = []
    for block in blocks:
        header, *rows, last = (" & ".join(map(_escape_latex, row)) + r" \\" for row in block)
        lines += [rf"{header} \hline", *rows, rf"{last} \hline"]
    columns = "l" + "r" * (max(len(block[0]) for block in blocks) - 1)
    return "\n".join(
        [
            r"\begin{table}",
            rf"\caption{{{_escape_latex(caption)}}}",
            rf"\resizebox{{\ifdim\width>\linewidth\linewidth\else\width\fi}}{{!}}{{\begin{{tabular}}{{{columns}}}",
            r"\hline",
            *lines,
            r"\end{tabular}}",
            *(rf"\par\smallskip{{\footnotesize {_escape_latex(note)}\par}}" for note in notes),
            "\\end{table}\n",
        ]
    )


def escape_markdown(text: str) -> str:
    # An underscore within a word starts no emphasis.
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", _on_one_line(text))


def _escape_latex(text: str) -> str:
    # Two hyphens would become a dash.
    return re.sub("-(?=-)", "-{}", _on_one_line(text).translate(str.maketrans(_LATEX_ESCAPES)))


def _on_one_line(text: str) -> str:
    return printable(" ".join(text.split()))
