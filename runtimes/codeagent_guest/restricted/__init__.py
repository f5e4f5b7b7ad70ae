"""The language policy of RestrictedPythonRuntime, and its worker for machines that cannot confine one."""
