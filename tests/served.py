"""The suite's stand-in for a vLLM server."""

from contextlib import contextmanager

from conformance.fixtures.folders import new_folder
from conformance.fixtures.models import build_model, build_tokenizer
from conformance.fixtures.vllm.fake_server import FakeVllm
from conformance.fixtures.vllm.proxy import listening, weights_to_serve
from scenarios.runs import SERVED


@contextmanager
def server(between=lambda path, body: None, model=None, tokenizer=None):
    """`between` may answer in the engine's place."""
    engine = FakeVllm(model or build_model(SERVED), tokenizer or build_tokenizer())
    if model:
        model.save_pretrained(folder := new_folder())
    engine.start_on(str(folder) if model else weights_to_serve(SERVED))
    with listening(lambda path, body: between(path, body) or engine.answer(path, body)) as url:
        yield {"use_vllm": True, "vllm_server_base_url": url}
