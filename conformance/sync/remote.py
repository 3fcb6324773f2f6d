"""A real vLLM server."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..results import CannotRun, ScenarioError

URL_VARIABLE = "GRPO_CHECK_VLLM_URL"
SECONDS = 120


class Reply(NamedTuple):
    status: int
    content: Any  # For JSON, or else a string


@dataclass
class Remote:
    url: str

    def answer(self, path: str, body: Any = None) -> Reply:
        import requests

        key = os.environ.get("VLLM_API_KEY")
        reply = requests.request(
            "GET" if body is None else "POST",
            self.url.rstrip("/").removesuffix("/v1") + path,
            json=body,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=SECONDS,
            allow_redirects=False,
        )
        try:
            return Reply(reply.status_code, reply.json())
        except ValueError:
            return Reply(reply.status_code, reply.text)

    def must(self, path: str, body: Any = None) -> Any:
        try:
            status, content = self.answer(path, body)
        except OSError as error:
            raise ScenarioError(f"The vLLM server could not be reached for {path} ({type(error).__name__}).") from None
        if status != 200:
            raise ScenarioError(
                f"The vLLM server answered {path} with HTTP {status}: {content!r:.300}. It must serve the suite's "
                "model, share TMPDIR with this host, and have the flags in docs/vllm.md."
            )
        return content

    def start_on(self, folder: str) -> None:
        """Leave it as a new process with these weights would be, which would take a minute to start."""
        for card in self.must("/v1/models")["data"][1:]:
            self.must("/v1/unload_lora_adapter", {"lora_name": card["id"]})
        self.must("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": folder}})
        self.must("/reset_prefix_cache", {})
        self.must("/update_weight_version", {"new_version": "default"})


def version_at(url: str) -> str:
    if "@" in url or "?" in url:
        raise CannotRun("--vllm may hold no password or query, as it is in the report. Put a key in VLLM_API_KEY.")
    try:
        return str(Remote(url).must("/version")["version"])
    except (ScenarioError, LookupError, TypeError) as error:
        raise CannotRun(f"--vllm is not the address of a vLLM server that is up. {error}") from None
