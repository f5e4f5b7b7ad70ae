"""The conformance tests whose code a runtime cannot run. tests/sandbox/restricted/ has stand-ins for some."""

import re

_USES_WITHHELD_BUILTINS = r"humaneval|globals\(\)|a_library_too_large"
_NEEDS_THE_KERNEL = (
    r"test_confinement\.py|test_forks\.py|descriptors_are_capped|a_crash_is"
    r"|all_ways_of_printing|deleted files|deep folders"
)
_USES_UNVETTED_MODULES = r"""(?x)
    many_threads | a_thread_left | threads_are | pickle\.loads | import\ signal | mmap
    | memory_is_capped\[.*code3 | artifacts_are_the_files
    | numpy | figures | scientific | ordinary_programs | frames_return | analysts | writable_copy | an_image
    | records_read | instances_of_the_codes
"""
_ANY_LIBRARY = r"sandbox/test_(charts|libraries)\.py::(?!test_every_runtime)"
# The test image has only the data extra's libraries and matplotlib's own fonts.
_EXTRA_LIBRARIES = r"\.py::test_(altair|duckdb|plotly|polars|seaborn|cjk|all_libraries)"
_LEFT_OUT = {
    # A fork runs only the tests of guards and limits. Its parent has not preloaded NumPy, which one of them needs.
    "fork": [r"^(?!.*test_(confinement|limits)\.py)", "import numpy"],
    "docker": [_EXTRA_LIBRARIES],
    "restricted": [_USES_WITHHELD_BUILTINS],
    "unconfined": [_USES_WITHHELD_BUILTINS, _NEEDS_THE_KERNEL, _USES_UNVETTED_MODULES, _ANY_LIBRARY],
}


def applies(test):
    runtime_name = test.callspec.params.get("runtime_name") if hasattr(test, "callspec") else None
    return not any(re.search(pattern, test.nodeid) for pattern in _LEFT_OUT.get(runtime_name, ()))
