"""Reading and writing table files. pandas is imported at first use."""

from codeagent.data.inputs import Inputs, ReadWarning, load_inputs, read_table
from codeagent.data.options import AmbiguousFile, ReadOptions
from codeagent.data.origins import Origin
from codeagent.data.reloading import read_origins, reload_inputs
from codeagent.data.saving import check_destination, check_free, save_new, write_table

__all__ = [
    "AmbiguousFile",
    "Inputs",
    "Origin",
    "ReadOptions",
    "ReadWarning",
    "check_destination",
    "check_free",
    "load_inputs",
    "read_origins",
    "read_table",
    "reload_inputs",
    "save_new",
    "write_table",
]
