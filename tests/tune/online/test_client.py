"""Jobs whose service misbehaves."""

import contextlib
import json
import threading
import time
import warnings
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from models import Residual, Stack, rows
from training import assert_mesh_changes_nothing, train

import apir
from apir.tune.online import advisers
from apir.tune.online.settings import Advice, Gradient, Model, Setting

MODEL = Model((Gradient("w", 4, "f32"),), Setting())


@contextlib.contextmanager
def fake_service(answer):
    """`answer(request)` gives the bytes that are sent back. Yields the address, and the requests so far."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            requests.append(self)
            self.wfile.write(answer(self))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def ok(size=64, way=False, is_final=False):
    recommended = {"bucket_size": size, "is_hierarchical_reduce": way}
    reply = {"recommended_hyperparameters": recommended, "is_autotune_completed": is_final}
    return b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(reply).encode()


def outcome_at(url):
    """The first advice, or the first warning."""
    adviser, deadline = advisers.adviser_for(url, "Model", "0", MODEL), time.monotonic() + 60
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        while (advice := adviser.poll(0)) is None and not caught and time.monotonic() < deadline:
            time.sleep(0.002)
    return advice or str(caught[0].message)


@pytest.mark.parametrize(
    "answer",
    [b"", b"\xff\x00 secret\r\n", b"HTTP/1.0 200 OK\r\n\r\n<html>", b"HTTP/1.0 200 OK\r\n\r\n" + b"[" * 10**5,
     b"HTTP/1.0 200 OK\r\n\r\n[]", b"HTTP/1.0 500 No\r\n\r\nBearer secret", ok(0), ok(-1), ok(True), ok(2**80),
     ok(float("nan")), ok("1"), ok(way="no"), ok(is_final=None)],
    ids=range(14),
)  # fmt: skip
def test_garbage_gives_a_warning_without_the_token(monkeypatch, answer):
    monkeypatch.setenv("APIR_TUNE_TOKEN", "secret")
    with fake_service(lambda _: answer) as (url, _):
        warning = outcome_at(url)
    assert "goes on with the last settings" in warning and "secret" not in warning


def test_the_token_goes_to_no_proxy_and_follows_no_redirect(monkeypatch):
    with fake_service(lambda _: ok()) as (other, strays):
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, other)
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("APIR_TUNE_TOKEN", "secret")
        with fake_service(lambda _: f"HTTP/1.0 307 There\r\nLocation: {other}\r\n\r\n".encode()) as (url, _):
            assert "307" in outcome_at(url)
        with fake_service(lambda _: ok()) as (url, requests):
            assert outcome_at(url) == Advice(Setting(64))
    assert not strays and {each.headers["Authorization"] for each in requests} == {"Bearer secret"}


def test_a_token_that_is_no_header_is_not_repeated(monkeypatch):
    monkeypatch.setenv("APIR_TUNE_TOKEN", "sec\nret")
    with pytest.raises(apir.Error, match=r"^APIR_TUNE_TOKEN must be [^\n]*spaces$"):
        advisers.check_needs("http://127.0.0.1:1")


def test_training_does_not_wait_for_an_answer():
    asked, released = threading.Event(), threading.Event()

    def scenario(parallel):
        model = parallel(Stack(Residual()))
        before = train(model, rows(4, 4))
        assert "forward" not in vars(model) or asked.wait(20)
        return before, train(model, rows(*[4] * 12))

    with fake_service(lambda _: (asked.set(), released.wait(), ok())[-1]) as (url, requests):
        try:
            assert_mesh_changes_nothing(scenario, "dp=2", autotune=url)
            assert len(requests) == 1
        finally:
            released.set()
