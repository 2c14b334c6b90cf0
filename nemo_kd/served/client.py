"""JSON over HTTP, from a server that may be slow, overloaded or restarting. Its key goes to no other address."""

import contextlib
import json
import logging
import os
import random
import re
import time
import urllib.request
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import urllib3
from urllib3.exceptions import HTTPError, MaxRetryError, ProtocolError

from nemo_kd.config.teachers import KEY_VARIABLE, TeacherConfig
from nemo_kd.errors import ServerError, UserError
from nemo_kd.files.text import visible

log = logging.getLogger(__name__)

CONNECTIONS, _KEPT_OPEN = 64, 1024
_PASSING = (408, 425, 429, 502, 503, 504, *range(520, 530))  # the last are Cloudflare's and Anthropic's
_FIRST_TRIES, _LONGEST_PAUSE, _SECONDS_TO_CONNECT = 4, 8.0, 20.0
_QUIET_AT_FIRST, _QUIET_AFTER_A_WARNING = 5, 60  # seconds. A wrong address gets its error alone.


class Refusal(ServerError):
    """The server won't take this request, however often it is sent."""

    def __init__(self, text: str, status: int = 0, said: str = "") -> None:
        super().__init__(text)
        self.status, self.said = status, said


class _Patience(urllib3.Retry):
    """urllib3 counts attempts. This counts the time since the first one failed."""

    client: "Client"
    since: float | None = None

    def new(self, **changes: Any) -> "_Patience":
        retry: Any = super().new(**changes)
        retry.client, retry.since = self.client, self.since or time.monotonic()
        return retry

    def is_exhausted(self) -> bool:
        return super().is_exhausted() or time.monotonic() - (self.since or 0) > self.client.wait_seconds

    def get_backoff_time(self) -> float:
        return min(0.1 * 2 ** min(len(self.history), 10), _LONGEST_PAUSE) * random.SystemRandom().uniform(0.5, 1)

    def parse_retry_after(self, text: str) -> float:
        """Some APIs give a fraction, which the standard doesn't allow."""
        with contextlib.suppress(HTTPError):
            return float(text) if re.fullmatch(r"\s*\d+\.\d+\s*", text) else super().parse_retry_after(text)
        return 0

    def sleep(self, response: Any = None) -> None:
        last = self.history[-1]
        asked = self.get_retry_after(response) if response else None
        self.client.hold_back(asked or 0, f"status {last.status}" if last.status else _in_words(last.error))
        super().sleep(response)


class Client:
    """Threads share one. A rank gets a copy, which reads the key from its own environment."""

    def __init__(self, url: str, key_variable: str, wait_seconds: float) -> None:
        self.url, self.key_variable, self.wait_seconds = url, key_variable, wait_seconds
        self._key = os.environ.get(key_variable, "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise UserError(f"{key_variable} holds a space or a character that no key has. Set it again.")
        self._pool, self._not_before, self._quiet_until = _pool_for(url), 0.0, time.monotonic() + _QUIET_AT_FIRST

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.url, self.key_variable, self.wait_seconds)

    def call(
        self,
        path: str,
        body: Any = None,
        *,
        is_patient: bool = True,
        retries_500: bool = True,
        parse: Callable[[bytes], Any] = json.loads,
    ) -> Any:
        """`path` is relative to the API's base. Before a job has begun, it is not patient with a wrong address."""
        tries = None if is_patient else _FIRST_TRIES
        statuses = (*_PASSING, 500) if is_patient and retries_500 else _PASSING
        retry: Any = _Patience(
            None, tries, tries, other=tries, allowed_methods=None, status_forcelist=statuses, raise_on_status=False
        )
        retry.client, method, url = self, "GET" if body is None else "POST", urljoin(f"{self.url}/", path)
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        options = {"body": body and json.dumps(body).encode(), "headers": headers, "redirect": False}
        timeout = urllib3.Timeout(connect=_SECONDS_TO_CONNECT, read=self.wait_seconds if body else _SECONDS_TO_CONNECT)
        time.sleep(max(self._not_before - time.monotonic(), 0))
        try:
            while True:
                response = self._pool.urlopen(method, url, retries=retry, timeout=timeout, **options)
                if response.status != 200:
                    raise self._error(response, statuses)
                with contextlib.suppress(ValueError, RecursionError):
                    return parse(response.data)
                # A proxy may pass on half of a reply as if it were whole.
                retry = response.retries.increment(method, url, error=ProtocolError("its reply is no whole JSON"))
                retry.sleep()
        except HTTPError as error:
            cause = _in_words(error.reason if isinstance(error, MaxRetryError) else error)
            waited = f" for {self.wait_seconds / 60:g} minute(s)" * is_patient
            raise ServerError(f"{self.url} gave no answer{waited}: {self.shown(cause)}.") from None

    def hold_back(self, seconds: float, cause: str) -> None:
        """A rate limit holds for all requests, and not only for the one that met it."""
        if seconds > self.wait_seconds:
            raise ServerError(f"{self.url} asks for a pause of {seconds:,.0f} s ({cause}), which is too long to wait.")
        self._not_before = max(self._not_before, (now := time.monotonic()) + seconds)
        if now > self._quiet_until:
            self._quiet_until = now + _QUIET_AFTER_A_WARNING
            log.warning("Trying %s again: %s.", self.url, self.shown(cause))

    def shown(self, text: object) -> str:
        """The server's own words, which may repeat the key."""
        words = str(text).replace(self._key, "[the key]") if self._key else str(text)
        return visible(" ".join(words[:2000].split())[:300]).rstrip(".")

    def _error(self, response: Any, passing: tuple[int, ...]) -> ServerError:
        said: Any = response.data.decode(errors="replace")
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            said = json.loads(said)
            for field in ("error", "message"):
                said = said.get(field, said)
        said = self.shown(said) or "no cause is given"
        text = f"{self.url} answers with status {response.status}: {said}."
        if response.status in passing:
            return ServerError(f"{text} That has lasted for {self.wait_seconds / 60:g} minute(s).")
        if target := response.get_redirect_location():
            where = self.shown(target.partition("?")[0])
            text = f"{self.url} redirects to {where}, and your data and key go only where you have sent them."
        elif response.status in (401, 403):
            text += f" {'Check' if self._key else 'Set'} the key in {self.key_variable}."
        return Refusal(text, response.status, said)


def client_for(keys: TeacherConfig, name: str = "") -> Client:
    return Client(keys.url or "", key_variable(name), 60 * keys.wait_minutes)


def key_variable(teacher: str) -> str:
    own = f"{KEY_VARIABLE}_{teacher.upper().replace('-', '_')}"
    return own if teacher and own in os.environ else KEY_VARIABLE


def _pool_for(url: str) -> Any:
    """Only HTTPS takes a proxy, as over plain HTTP the proxy would read the key."""
    address, proxy = urlsplit(url), urllib.request.getproxies().get("https")
    if address.scheme != "https" or not proxy or urllib.request.proxy_bypass(address.netloc):
        return urllib3.PoolManager(maxsize=_KEPT_OPEN)
    parts = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    headers = urllib3.make_headers(proxy_basic_auth=parts.auth and unquote(parts.auth))
    return urllib3.ProxyManager(parts._replace(auth=None).url, proxy_headers=headers, maxsize=_KEPT_OPEN)


def _in_words(error: object) -> str:
    """Without the objects that urllib3 names in it."""
    return re.sub(r"^(<.*?>|\w+\(.*?\)): ", "", str(error))


def model_card(client: Client, name: str | None, *, is_patient: bool = False) -> dict[str, Any]:
    """The entry of `/models` with this name, or the only one."""
    found = client.call("models", is_patient=is_patient)
    cards = found.get("data") if isinstance(found, dict) else found
    if not (cards and isinstance(cards, list) and all(isinstance(each, dict) and "id" in each for each in cards)):
        raise ServerError(f"{client.url}/models lists no model. Name the base of an OpenAI-style API.")
    if len(chosen := [card for card in cards if name in (None, card["id"])]) != 1:
        served = client.shown(", ".join(str(card["id"]) for card in cards))
        raise UserError(f"{client.url} serves {served}. Set teacher.model to {'one of them' if cards[1:] else 'that'}.")
    return chosen[0]
