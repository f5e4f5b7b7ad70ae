"""Reading and writing table files. pandas is imported at first use."""

from codeagent.data.inputs import Inputs, Origin, ReadWarning, load_inputs, read_table, reload_inputs
from codeagent.data.options import ReadOptions
from codeagent.data.saving import check_destination, check_free, save_new, write_table

__all__ = [
    "Inputs",
    "Origin",
    "ReadOptions",
    "ReadWarning",
    "check_destination",
    "check_free",
    "load_inputs",
    "read_table",
    "reload_inputs",
    "save_new",
    "write_table",
]
