"""Reading and writing the files that analysts have."""

from codeagent.data.options import ReadOptions
from codeagent.data.reading import read_table

__all__ = ["ReadOptions", "read_table"]
