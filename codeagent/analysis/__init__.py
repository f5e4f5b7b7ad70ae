"""Questions about files: the Analyst, its sources, and saved analyses run again."""
