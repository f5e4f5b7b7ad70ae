"""CodeAgent and its parts. Start at agent.py."""
