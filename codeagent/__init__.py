"""Typed LLM agents, and a fast kernel sandbox for the code they write."""

import lazy_loader

# The public names are listed in __init__.pyi. Each loads at first use, so a program pays only for the parts it needs.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)

# `from codeagent import *` must not need an extra.
__all__ = [name for name in _names if name not in ("McpServer", "OpenTelemetry", "Store")]
