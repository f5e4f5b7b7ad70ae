"""A file's tables with their notes and context, which `read_table` does not give."""

from codeagent.data.formats import read_tables
from codeagent.data.options import ReadOptions


def tables_in(path, notes=None, as_text=(), **options):
    return list(read_tables(path, ReadOptions(**options), [] if notes is None else notes, as_text=as_text))


def table_in(path, **options):
    [table] = tables_in(path, **options)
    return table
