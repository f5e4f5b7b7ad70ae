"""A model's Markdown as HTML that can do nothing: raw HTML, images and links stay the text that they were."""

from __future__ import annotations

from functools import cache

from markdown_it import MarkdownIt

from codeagent.core.text import printable


def inert_html(text: str) -> str:
    """Its headings come below those of the page."""
    parser = _parser()
    tokens = parser.parse(printable(text))
    for token in tokens:
        if token.type in ("heading_open", "heading_close"):
            token.tag = "h3" if token.tag <= "h2" else "h4"
        # The page's policy forbids the `style` that aligns a table's cells.
        if token.attrs.pop("style", "") == "text-align:right":
            token.attrSet("class", "numeric")
    return printable(parser.renderer.render(tokens, parser.options, {}))  # An entity may spell a control character.


@cache
def _parser() -> MarkdownIt:
    # The lines of a string in indented code are indented too, and are no block of code.
    off = ["image", "link", "autolink", "reference", "code"]
    return MarkdownIt("commonmark", {"html": False, "breaks": True}).enable("table").disable(off)
