"""The languages other than Python. Each runs in an engine inside the same confined worker."""
