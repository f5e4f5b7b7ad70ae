"""Why a query gave no rows. Each message begins with a fixed sentence, which is all that a private model is told."""

from codeagent.core.errors import ToolError
from codeagent.core.text import clip

NOT_READ_ONLY = "The database is read-only: send one SELECT that changes nothing and locks nothing."
NOT_ALLOWED = "The query uses a function or a system table that is not allowed here."
TOO_SLOW = "The query was stopped at the time limit. Filter earlier, or avoid joins that multiply rows."
TOO_LARGE = "The result is too large, so none of it was returned. Aggregate or filter in SQL, or select fewer columns."
INCOMPLETE = "The database cut the result short, so none of it was returned. Compute it in another way."
UNREACHABLE = "The database could not be reached."
CANCELLED = "The query was cancelled."
BAD_SYNTAX = "The database found a syntax error in the query."
NO_TABLE = "The query names a table that does not exist."
NO_COLUMN = "The query names a column that does not exist."
AMBIGUOUS = "The query names a column that several of its tables have."
NO_FUNCTION = "The query uses a function or an operator that does not exist for those types."
BAD_GROUPING = "The query uses a column or an aggregate in a way that its GROUP BY does not allow."
BAD_VALUE = "A value could not be converted or computed, as in a bad cast or a division by zero."
NO_PERMISSION = "The database user lacks a permission that the query needs."
FAILED = "The database refused the query."

CAUSES = (
    *(NOT_READ_ONLY, NOT_ALLOWED, TOO_SLOW, TOO_LARGE, INCOMPLETE, UNREACHABLE, CANCELLED, BAD_SYNTAX),
    *(NO_TABLE, NO_COLUMN, AMBIGUOUS, NO_FUNCTION, BAD_GROUPING, BAD_VALUE, NO_PERMISSION, FAILED),
)
_IN_DUCKDB = {
    "Parser Error": BAD_SYNTAX,
    "Table with name": NO_TABLE,
    "Ambiguous": AMBIGUOUS,
    "Conversion Error": BAD_VALUE,
    "Permission Error": NOT_ALLOWED,
    "GROUP BY": BAD_GROUPING,
    "rows do not fit in memory": TOO_LARGE,
    **dict.fromkeys(["Referenced column", "does not have a column"], NO_COLUMN),
    **dict.fromkeys(["Function with name", "No function matches"], NO_FUNCTION),
    **dict.fromkeys(["read-only", "Nothing lasts from one query"], NOT_READ_ONLY),
}


def cause_in_duckdb(message: str) -> str:
    """Of an error from a DuckDB file or from a large table. It is empty for any other."""
    first = message.partition("\n")[0]
    return next((cause for words, cause in _IN_DUCKDB.items() if words in first), "")


class QueryError(ToolError):
    """A query was refused or failed. `cause` is one of `CAUSES`. `detail` may quote the data."""

    def __init__(self, cause: str, detail: str = "") -> None:
        super().__init__(f"{cause} {clip(detail, 1500)}".rstrip())
        self.cause, self.detail = cause, detail
