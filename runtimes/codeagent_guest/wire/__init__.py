"""The wire format, which the host imports too."""

# For each library whose values can cross: how their tags begin, and the module here that describes and builds them.
LIBRARIES = {
    "pandas": ("pd", "codeagent_guest.wire.tables"),
    "numpy": ("np", "codeagent_guest.wire.arrays"),
    "polars": ("pl", "codeagent_guest.wire.polars_tables"),
    "PIL": ("pil", "codeagent_guest.wire.images"),
}
