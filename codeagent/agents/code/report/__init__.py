"""A run of a CodeAgent as HTML: a page that stands alone, or a notebook's output."""

from codeagent.agents.code.report.page import notebook_html, save_report

__all__ = ["notebook_html", "save_report"]
