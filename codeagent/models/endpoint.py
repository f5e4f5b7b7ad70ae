"""Where a provider's requests go, and which key may go with them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

from codeagent.core.errors import ConfigurationError
from codeagent.core.text import clip, printable
from codeagent.models.providers import Provider, Settings

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SHORTEST_SECRET = 6  # Hiding a placeholder key such as "x" would only garble messages.


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    port: int
    path: str
    query: str = field(repr=False)

    @property
    def host_and_port(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def authority(self) -> str:
        return self.host_and_port.removesuffix(f":{_default_port(self.scheme)}")

    @cached_property
    def origin(self) -> str:
        return f"{self.scheme}://{self.authority}"


@dataclass(frozen=True, slots=True)
class HttpRequest:
    """`timeout` is for the whole reply or, when `streaming`, for each silence. `secrets` are kept out of errors."""

    address: Address
    target: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    body: bytes = field(repr=False)
    timeout: float
    streaming: bool = False
    method: str = "POST"
    secrets: tuple[str, ...] = field(default=(), repr=False)
    key_advice: str = ""


def safe_excerpt(text: str, secrets: Iterable[str], limit: int) -> str:
    """Outside text made fit for an error message: short, printable and free of secrets."""
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            for spelling in (secret, secret.replace("/", "\\/"), quote(secret, safe="")):  # As in JSON and in a URL.
                text = text.replace(spelling, "[hidden]")
    return printable(clip(text, limit))


class Endpoint:
    """Builds the requests to a provider's server. It reads the environment at each call, and keeps no key from it."""

    def __init__(self, provider: Provider, settings: Settings) -> None:
        self._provider = provider
        self._settings = settings
        self._headers = {name.lower(): _header_value(name, value) for name, value in settings.headers.items()}
        self._given_address = None if settings.base_url is None else self._parse(settings.base_url)

    def address(self) -> Address:
        """Where calls would go now. Raises if an address or a key is missing."""
        return self._destination()[0]

    def post_json(
        self, path: str, body: dict[str, Any], *, headers: Mapping[str, str] | None = None, streaming: bool = False
    ) -> HttpRequest:
        content = _json_bytes(_merged(body, self._settings.extra_body))
        headers = {"content-type": "application/json", **(headers or {})}
        return self.post(path, content, headers=headers, streaming=streaming)

    def post(self, path: str, body: bytes, *, headers: Mapping[str, str], streaming: bool = False) -> HttpRequest:
        address, key = self._destination()
        target = address.path + path
        secrets = [key, *(word for value in self._headers.values() for word in value.split()[-1:])]
        if address.query:
            target += ("&" if "?" in path else "?") + address.query
            secrets += [value for _, value in parse_qsl(address.query)]
        key_header = self._provider.key_header
        authorization = {key_header: f"Bearer {key}" if key_header == "authorization" else key} if key else {}
        return HttpRequest(
            address,
            target,
            {**headers, **authorization, **self._headers},
            body,
            self._settings.timeout,
            streaming,
            secrets=tuple(secrets),
            key_advice="Check the API key." if key else self._no_key_advice(),
        )

    def _destination(self) -> tuple[Address, str]:
        """The address and the key for it. A key from the environment goes only to the provider's own address."""
        provider = self._provider
        named_url = os.environ.get(provider.url_variable or "") or provider.url
        address = self._given_address or (self._parse(named_url) if named_url else None)
        if address is None:
            raise ConfigurationError(
                f"{provider.name} needs the server's address, such as http://localhost:8000/v1. "
                f"Set {provider.url_variable}, or pass base_url= to get_model."
            )
        if self._settings.api_key is not None:
            return address, _header_value("api_key", self._settings.api_key)
        own_url = provider.url or named_url
        if not own_url or self._parse(own_url).origin != address.origin:
            return address, ""
        for variable in provider.key_variables:
            if key := _header_value(variable, os.environ.get(variable, "")):
                return address, key
        if provider.is_vendor and provider.key_header not in self._headers:
            raise ConfigurationError(
                f"{provider.name} needs an API key. Set {' or '.join(provider.key_variables)}, "
                "or pass api_key= to get_model."
            )
        return address, ""

    def _no_key_advice(self) -> str:
        provider = self._provider
        advice = "No API key was sent: pass api_key= to get_model."
        if not provider.key_variables:
            return advice
        return f"{advice} {provider.key_variables[0]} goes only to {provider.url or provider.url_variable}."

    def _parse(self, url: str) -> Address:
        return _ollama_address(url) if self._provider.name == "ollama" else parse_address(url)


@lru_cache(maxsize=256)
def parse_address(url: str) -> Address:
    # A URL can hold a password, so these errors do not repeat it.
    try:
        parts = urlsplit(url.strip())
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        raise ConfigurationError("The server's address has a malformed host or port.") from None
    if parts.scheme not in ("http", "https") or not host:
        raise ConfigurationError("The server's address must start with http:// or https:// and name a host.")
    if parts.username is not None:
        raise ConfigurationError("The server's address holds a login. Pass it in api_key= or headers= instead.")
    path, query = (quote(piece, safe="%/:@!$&'()*+,;=") for piece in (parts.path.rstrip("/"), parts.query))
    return Address(parts.scheme, host, port or _default_port(parts.scheme), path, query)


def _ollama_address(url: str) -> Address:
    """Accept a bare host, as Ollama's own tools do, and an address that ends in /v1 or /api."""
    if "://" not in url:
        host, slash, path = url.strip().partition("/")
        host = f"127.0.0.1{host}" if host.startswith(":") else host
        url = f"http://{host}{'' if re.search(r':[0-9]+$', host) else ':11434'}{slash}{path}"
    return parse_address(url.rstrip("/").removesuffix("/v1").removesuffix("/api"))


def _default_port(scheme: str) -> int:
    return 443 if scheme == "https" else 80


def _header_value(name: str, value: object) -> str:
    text = value.strip() if isinstance(value, str) else None
    if text is None or not (text.isascii() and text.isprintable() and _HEADER_NAME.fullmatch(name)):
        raise ConfigurationError(f"{name!r} cannot be sent as a header: it must be one line of ASCII text.")
    return text


def _json_bytes(body: dict[str, Any]) -> bytes:
    from pydantic_core import to_json

    with suppress(ValueError):
        return to_json(body, inf_nan_mode="null")
    try:  # json is slower, but it can write half of a surrogate pair, as in a file name that is not UTF-8.
        return json.dumps(body, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"A schema or extra_body holds a value that JSON cannot: {error}") from None


def _merged(body: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """Nested objects are merged, and None removes a key."""
    merged = dict(body)
    for key, value in extra.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            merged[key] = _merged(merged[key], value)
        else:
            merged[key] = value
    return merged
