"""What to write in place of the things that no sandbox does. The host imports this too."""

from __future__ import annotations

import errno
import re
import traceback

PROCESSES = (
    "The sandbox cannot start processes or run programs, and nothing can be installed. Do the work in Python with the "
    "installed libraries. To work in parallel, use concurrent.futures.ThreadPoolExecutor."
)
NETWORK = "The sandbox has no network. Use the variables, files and functions that you were given."
INSTALLING = "Nothing can be installed in the sandbox. Use the libraries that are there."
PLOTLY_IMAGE = "plotly cannot write an image here. Call fig.show(), or draw the chart with matplotlib."
ALTAIR = (
    "An Altair chart cannot be shown here. Draw it with matplotlib and call plt.show(). Only if Altair was asked for, "
    "call chart.save('chart.html')."
)
LARGE_INTEGER = (
    "A whole number is past 2**53, where a Number is not exact. Compute with BigInt, as in 2n ** 60n. If an "
    "approximate value will do, divide first."
)
LARGE_POWER = "A power of integers is past 2**53, and so not exact. Multiply HUGEINTs, or cast to DOUBLE first."
LARGE_CAST = "A float was cast to an integer past 2**53, which is not exact. Compute with HUGEINTs throughout."
LARGE_REMAINDER = (
    "A number past 2**53 went through a float, so its remainder is not exact. Compute with HUGEINTs throughout, and "
    "divide with //."
)
NULL_AS_NUMBER = "A null would count as 0 here. Filter it out first."
SORTED_AS_TEXT = (
    "Without a comparison, numbers and Dates are sorted as texts, so 10 comes before 9. Give one, as in "
    ".sort((a, b) => a < b ? -1 : a > b ? 1 : 0)."
)
CATEGORY_AS_TEXT = (
    "An ordered category would be compared alphabetically here. Name the labels that you mean instead. In SQL, "
    "you can also compare with cast_to_type('label', the_column)."
)
ALL = (
    *(PROCESSES, NETWORK, INSTALLING, PLOTLY_IMAGE, ALTAIR),
    *(LARGE_INTEGER, LARGE_POWER, LARGE_CAST, LARGE_REMAINDER, NULL_AS_NUMBER, CATEGORY_AS_TEXT, SORTED_AS_TEXT),
)

_BY_MODULE = {
    **dict.fromkeys(["subprocess", "multiprocessing", "pty", "loky"], PROCESSES),
    **dict.fromkeys(["socket", "urllib", "urllib3", "http", "requests", "httpx", "aiohttp", "smtplib"], NETWORK),
    **dict.fromkeys(["pip", "ensurepip"], INSTALLING),
}
# Functions written in C leave no frame, so they are known by the code's own line or by their message.
_STARTS_A_PROCESS = re.compile(r"\b(system|popen|fork(pty)?|exec[lv]p?e?|(posix_)?spawn\w*)\(")
_BY_MESSAGE = {
    re.compile(r"\b[Kk]aleido\b"): PLOTLY_IMAGE,
    re.compile(r"\bvl.convert\b"): ALTAIR,
    re.compile(r"Failed to download extension|install the required extension|error sending request"): NETWORK,
    re.compile(r"^(os\.(system|popen|fork|exec\w*|spawn\w*)|multiprocessing\.\w+) .*cannot be used here"): PROCESSES,
}


def advice_on(error: BaseException) -> str:
    """Empty unless the error, or one that led to it, is the sandbox's refusal."""
    chain = [error]
    for each in chain:
        if found := _advice_on_one(each):
            return found
        chain += [cause for cause in (each.__cause__, each.__context__) if cause is not None and len(chain) < 20]
    return ""


def _advice_on_one(error: BaseException) -> str:
    report = traceback.TracebackException(type(error), error, None, compact=True)
    if found := next((text for pattern, text in _BY_MESSAGE.items() if pattern.search(str(report)[:4000])), ""):
        return found
    if isinstance(error, ImportError):
        return _BY_MODULE.get(str(error.name).partition(".")[0], "")
    if not (isinstance(error, OSError) and error.__traceback__):
        return ""
    if type(error).__name__ == "gaierror" or error.errno == errno.ENETUNREACH:
        return NETWORK
    *_, module = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__))
    if not (isinstance(error, PermissionError) or module == "multiprocessing.synchronize"):  # /dev/shm may be missing.
        return ""
    if found := _BY_MODULE.get(module.partition(".")[0], ""):
        return found
    line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    return PROCESSES if error.errno == errno.EPERM and _STARTS_A_PROCESS.search(line) else ""
