"""Read-only access to SQL databases. pandas, SQLAlchemy and the drivers are imported at first use."""

from codeagent.databases.database import Database
from codeagent.databases.errors import QueryError
from codeagent.databases.location import is_database

__all__ = ["Database", "QueryError", "is_database"]
