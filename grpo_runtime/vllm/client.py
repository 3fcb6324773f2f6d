"""HTTP calls to the server, and the three ways in which one fails."""

import os
import re
import time
from typing import Any

import requests
import requests_unixsocket
from requests_unixsocket import DEFAULT_SCHEME as UNIX_SCHEME

from .options import COMMAND

KEY_VARIABLE = "VLLM_API_KEY"  # The server reads the same one.
DEV_MODE = "VLLM_SERVER_DEV_MODE=1"
LORA_UPDATING = "VLLM_ALLOW_RUNTIME_LORA_UPDATING=True and --enable-lora"
# What a server must be started with to have each path
NEEDED_FOR = {
    **dict.fromkeys(("/v1/load_lora_adapter", "/v1/unload_lora_adapter"), LORA_UPDATING),
    **dict.fromkeys(("/collective_rpc", "/reset_prefix_cache", "/server_info"), DEV_MODE),
    **dict.fromkeys(("/update_weight_version", "/weight_info"), f"{DEV_MODE}, on vLLM 0.27 or later"),
}
BUSY = (408, 429, 502, 503, 504)
CONNECT_SECONDS, POLL_SECONDS = 10, 0.25


class EngineError(RuntimeError):
    """The run cannot go on with this server."""


class Refused(EngineError):
    """The server is well, and will not do what it was asked."""


class RetryableError(EngineError):
    """Another try may succeed."""


class Client:
    def __init__(self, url: str, start_seconds: float, request_seconds: float) -> None:
        self.url, self.start_seconds, self.request_seconds = url, start_seconds, request_seconds
        self.is_own = url.startswith(UNIX_SCHEME)
        self.name = "The run's own vLLM server" if self.is_own else f"The vLLM server at {url}"

    def request(self, method: str, path: str, **options: Any) -> requests.Response:
        with requests_unixsocket.Session() as session:
            session.trust_env = not self.is_own  # No proxy reaches a socket.
            return session.request(method, self.url + path, allow_redirects=False, **options)

    def call(self, path: str, body: Any = None, seconds: float | None = None) -> Any:
        """A POST if there is a body. Gives the reply's JSON, or else its text."""
        seconds, key = seconds or self.request_seconds, api_key()

        def authorized(request: Any) -> Any:
            request.headers.update({"Authorization": f"Bearer {key}"} if key else {})
            return request

        try:
            reply = self.request(
                "GET" if body is None else "POST",
                path,
                json=body,
                auth=authorized,
                timeout=(min(CONNECT_SECONDS, seconds), seconds),
            )
        except requests.ReadTimeout:
            raise RetryableError(
                f"{self.name} gave no reply to {path} in {seconds:g} s (vllm_request_timeout)."
            ) from None
        except requests.exceptions.SSLError as error:
            raise EngineError(f"{self.name} has no TLS that can be trusted: {error}") from None
        except requests.RequestException as error:
            raise RetryableError(f"{self.name} could not be reached for {path} ({type(error).__name__}).") from None
        try:
            content = reply.json()
        except ValueError:
            content = reply.text
        if reply.status_code != 200:
            raise self.failure(path.partition("?")[0], reply.status_code, content, key)
        return content

    def failure(self, path: str, status: int, content: Any, key: str) -> EngineError:
        if status in (401, 403):
            fix = f"Check {KEY_VARIABLE}" if key else f"Set {KEY_VARIABLE} to its --api-key"
            return EngineError(f"{self.name} does not allow {path} (HTTP {status}). {fix}.")
        error = content.get("error") if isinstance(content, dict) else None
        if status in (404, 405) and error is None:
            fix = f"Start it with {NEEDED_FOR[path]}." if path in NEEDED_FOR else "Is that the address of vLLM?"
            return Refused(f"{self.name} has no {path}. {fix}")
        said = str(error.get("message") if isinstance(error, dict) else error or content)
        said = said.replace(key, "...") if key else said
        text = f"{self.name} answered {path} with HTTP {status}: {said[:500]!r}."
        # An engine that is dying answers 500, as does a healthy one that cannot load what it was sent.
        is_transient = status in BUSY or (status == 500 and (path == "/v1/completions" or not self.is_up()))
        is_adapter_gone = (status, path) == (404, "/v1/completions")
        return RetryableError(text) if is_transient or is_adapter_gone else Refused(text)

    def optional(self, path: str) -> Any:
        """None if the server does not offer it."""
        try:
            return self.call(path)
        except Refused:
            return None

    def is_up(self) -> bool:
        try:
            return self.request("GET", "/health", timeout=CONNECT_SECONDS).status_code < 500
        except requests.exceptions.SSLError:
            return True  # The next call says what is wrong.
        except requests.RequestException:
            return False

    def wait_until_up(self, after: str = "") -> None:
        deadline = time.monotonic() + self.start_seconds
        while not self.is_up():
            if time.monotonic() > deadline:
                raise EngineError(
                    f"{after} {self.name} was not up after {self.start_seconds:g} s (vllm_server_timeout). "
                    f"Check its log, or start it:\n    {COMMAND}".lstrip()
                )
            time.sleep(POLL_SECONDS)


def api_key() -> str:
    """Read at each call and kept nowhere, so that no config, checkpoint or log can hold it."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not re.fullmatch(r"[ -~]*", key):
        raise EngineError(f"{KEY_VARIABLE} must be one line of ASCII.")
    return key
