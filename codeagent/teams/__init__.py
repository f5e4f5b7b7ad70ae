"""Agents made of other agents: workflows, plans, teams, tree search and triggers."""

import lazy_loader

# The public names are listed in __init__.pyi, and each loads at first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
