"""The suite's stand-in for a vLLM server."""

from contextlib import contextmanager

from conformance.fixtures.models import build_model, build_tokenizer
from conformance.fixtures.vllm.fake_server import FakeVllm
from conformance.fixtures.vllm.proxy import listening, weights_to_serve
from scenarios.runs import SERVED


@contextmanager
def server(between=lambda path, body: None):
    """`between` may answer in the engine's place."""
    engine = FakeVllm(build_model(SERVED), build_tokenizer())
    engine.start_on(weights_to_serve(SERVED))
    with listening(lambda path, body: between(path, body) or engine.answer(path, body)) as url:
        yield {"use_vllm": True, "vllm_server_base_url": url}
