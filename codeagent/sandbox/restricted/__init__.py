"""The host's side of RestrictedPythonRuntime, which also restricts the language."""
