"""Messages, effects and the drivers that perform them. Imports nothing else from the library."""
