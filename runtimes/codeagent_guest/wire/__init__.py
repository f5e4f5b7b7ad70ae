"""The wire format, which the host imports too."""
