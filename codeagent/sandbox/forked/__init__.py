"""The host's side of workers forked from a template on this Linux machine."""
