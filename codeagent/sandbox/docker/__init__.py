"""The host's side of workers in containers. It runs on any platform, against a local or a remote engine."""
