"""A learned graph as files: its edge table in CSV, and Graphviz's DOT."""

from collections.abc import Hashable, Iterable

import pandas as pd

from jaxdag.storage.outputs import FileKind

EDGES_FILE = FileKind(
    "an edge table from jaxdag fit",
    rb"\Asource,target,weight,directed(,frequency,forward,backward,undecided)?\r?\n",
)
DOT_FILE = FileKind("a graph from jaxdag fit", rb"\Adigraph \{\r?\n  // Written by jaxdag fit")
_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "&": "&amp;"}


def format_dot(names: Iterable[Hashable], edges: pd.DataFrame) -> str:
    """Format the nodes and `Fit.edges` as DOT. Undecided edges are dashed, with no arrowhead."""
    lines = [f"  {_quote_name(name)};" for name in names]
    for edge in edges.itertuples(index=False):
        label, style = f"{edge.weight:.3g}", "" if edge.directed else ", dir=none, style=dashed"
        if "frequency" in edges:
            label += f" ({edge.frequency:.0%})"
            for column in "frequency", "forward", "backward", "undecided":
                style += f', {column}="{getattr(edge, column):g}"'
        endpoints = f"{_quote_name(edge.source)} -> {_quote_name(edge.target)}"
        lines.append(f'  {endpoints} [label="{label}"{style}];')
    return "\n".join(["digraph {", "  // Written by jaxdag fit", *lines, "}\n"])


def _quote_name(name: Hashable) -> str:
    return f'"{str(name).translate(str.maketrans(_ESCAPES))}"'
