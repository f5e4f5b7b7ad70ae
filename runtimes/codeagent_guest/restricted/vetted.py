"""The modules and built-in functions that code may use, and the exception that refuses anything else."""

import sys

# Each module's vetted names. A star is its whole documented interface, for modules that only compute.
VETTED = {
    **dict.fromkeys(
        """
        __future__ array base64 binascii bisect cmath collections.abc colorsys csv datetime decimal difflib fnmatch
        fractions graphlib hashlib heapq html html.parser itertools json keyword math numbers queue random re secrets
        statistics struct textwrap unicodedata zlib
        """.split(),  # noqa: SIM905
        "*",
    ),
    **({"math.integer": "*"} if sys.version_info >= (3, 15) else {}),
    "abc": "ABC ABCMeta abstractmethod",
    "ast": "literal_eval",
    "calendar": """
        Calendar TextCalendar MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY SUNDAY calendar day_abbr day_name
        firstweekday isleap leapdays month month_abbr month_name monthcalendar monthrange setfirstweekday timegm weekday
        weekheader
    """,
    "collections": "ChainMap Counter OrderedDict defaultdict deque namedtuple",
    "contextlib": """
        AbstractContextManager ExitStack asynccontextmanager closing contextmanager nullcontext redirect_stderr
        redirect_stdout suppress
    """,
    "copy": "copy deepcopy",
    "dataclasses": """
        FrozenInstanceError InitVar KW_ONLY MISSING asdict astuple dataclass field fields is_dataclass replace
    """,
    "enum": "Enum EnumMeta EnumType Flag IntEnum IntFlag StrEnum auto unique",
    "functools": "cache cached_property cmp_to_key lru_cache partial reduce total_ordering update_wrapper wraps",
    "hmac": "compare_digest digest new",
    "io": "BytesIO SEEK_CUR SEEK_END SEEK_SET StringIO TextIOWrapper UnsupportedOperation",
    "ipaddress": """
        AddressValueError IPv4Address IPv4Network IPv6Address IPv6Network collapse_addresses ip_address ip_interface
        ip_network
    """,
    "json.decoder": "JSONDecodeError",
    "operator": """
        abs add and_ attrgetter concat contains countOf delitem eq floordiv ge getitem gt iadd iand iconcat ifloordiv
        imod imul index indexOf inv invert ior ipow is_ is_not isub itemgetter itruediv ixor le length_hint lshift lt
        matmul methodcaller mod mul ne neg not_ or_ pos pow rshift setitem sub truediv truth xor
    """,
    "os": "fspath getcwd linesep listdir makedirs mkdir remove rename replace rmdir sep stat unlink urandom walk",
    "os.path": """
        abspath basename commonpath commonprefix dirname exists getmtime getsize isabs isdir isfile join normpath
        relpath sep split splitext
    """,
    "pathlib": "Path PurePath PurePosixPath PureWindowsPath",
    "pprint": "pformat pp pprint",
    "string": """
        Template ascii_letters ascii_lowercase ascii_uppercase capwords digits hexdigits octdigits printable
        punctuation whitespace
    """,
    "sys": """
        argv byteorder exc_info exit float_info getrecursionlimit getsizeof intern maxsize platform
        set_int_max_str_digits setrecursionlimit stderr stdin stdout version version_info
    """,
    "time": """
        asctime ctime gmtime localtime mktime monotonic monotonic_ns perf_counter perf_counter_ns process_time sleep
        strftime strptime struct_time time time_ns
    """,
    "traceback": "format_exc format_exception_only print_exc",
    "types": "BuiltinFunctionType FunctionType GeneratorType MappingProxyType NoneType SimpleNamespace",
    "typing": """
        AbstractSet Annotated Any AnyStr AsyncGenerator AsyncIterable AsyncIterator Awaitable BinaryIO Callable ClassVar
        Collection Concatenate Container Coroutine Counter DefaultDict Deque Dict Final FrozenSet Generator Generic
        Hashable IO Iterable Iterator List Literal LiteralString Mapping Match MutableMapping MutableSequence
        MutableSet NamedTuple Never NewType NoReturn NotRequired Optional OrderedDict ParamSpec Pattern Protocol
        Required Self Sequence Set Sized SupportsFloat SupportsInt TYPE_CHECKING TextIO Tuple Type TypeAlias TypeGuard
        TypeVar TypeVarTuple TypedDict Union Unpack assert_never cast final get_args get_origin overload override
        runtime_checkable
    """,
    "urllib.parse": """
        parse_qs parse_qsl quote quote_plus unquote unquote_plus urldefrag urlencode urljoin urlparse urlsplit
        urlunparse urlunsplit
    """,
    "uuid": "NAMESPACE_DNS NAMESPACE_URL UUID uuid3 uuid4 uuid5",
    "warnings": "filterwarnings simplefilter warn",
    "zoneinfo": "ZoneInfo ZoneInfoNotFoundError",
}

# What to write in place of a built-in function that the code does not get.
_NO_EVAL = "Write the code itself. To read data from text, use json.loads, ast.literal_eval, int or float."
_NO_SCOPES = "Use variables by name, or keep the values in a dict."
WITHHELD = {
    **dict.fromkeys(["compile", "eval", "exec"], _NO_EVAL),
    **dict.fromkeys(["globals", "locals"], _NO_SCOPES),
    **dict.fromkeys(["breakpoint", "help"], "Print what you want to see."),
}

_refusals: list[BaseException] = []


class Refused(BaseException):
    """The policy's refusal. The step fails even if the code catches it, as its result could differ from CPython's."""

    __module__ = "builtins"


def refusal(message: str) -> Refused:
    refused = Refused(message)
    if not _refusals:
        _refusals.append(refused)
    return refused


def forget_refusals() -> None:
    _refusals.clear()


def raise_if_refused() -> None:
    if _refusals:
        raise _refusals.pop()
