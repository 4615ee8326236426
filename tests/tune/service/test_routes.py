"""The service as any HTTP client sees it."""

import contextlib
import json
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tuning import Service, serve

import apir
from apir.tune.online.settings import Advice, Setting
from apir.tune.service.store import TunerStore

MIB = 2**20
DONE = "is_autotune_completed"
WIDTHS = {"f32": 4, "f16": 2, "bf16": 2}


def tensors(**declared):
    return [{"name": name, "num_elements": n * MIB, "dtype": dtype} for name, (n, dtype) in declared.items()]


ONE = tensors(a=(1, "f32"))
ASK = {"model_name": "known", "rank": 0, "train_iter": 0}
REPORT = ASK | {"speed": 1.0, "hyperparameters": {}}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("service") / "state.sqlite") as service:
        service.post("register_tensors", model_name="known", tensor_list=ONE, whether_to_bucket=True)
        yield service


def names_in(reply):
    return ["".join(each["name"] for each in bucket) for bucket in reply["recommended_hyperparameters"]["buckets"]]


def tune(service, name, declared, order):
    """Two ranks that report and ask in each iteration. Buckets of 20 MiB score best, and scores are negative."""
    reply = service.post("register_tensors", model_name=name, tensor_list=declared, whether_to_bucket=True)
    spans = [
        {"trace_id": 2**100, "action": "tensor_ready", "tensor_name": each, "start_time": 10 - i, "end_time": 11}
        for i, each in enumerate(reversed(order))
    ]
    service.post("report_tensor_execution_order", model_name=name, spans=spans)
    for step in range(100):
        used = reply["recommended_hyperparameters"]
        assert all(len({each["dtype"] for each in bucket}) == 1 for bucket in used["buckets"])
        assert sorted((each for bucket in used["buckets"] for each in bucket), key=declared.index) == declared
        sizes = [sum(each["num_elements"] * WIDTHS[each["dtype"]] for each in bucket) for bucket in used["buckets"]]
        score = -sum(abs(size - 20 * MIB) for size in sizes) * (1.1 if used["is_hierarchical_reduce"] else 1)
        replies = []
        for rank in (step % 2, 1 - step % 2):
            who = {"model_name": name, "rank": rank, "train_iter": step}
            assert service.post("report_metrics", **who, speed=score, hyperparameters=used) == {}
            replies.append(reply := service.post("ask_hyperparameters", **who))
        assert replies[0] == replies[1]
        if reply[DONE]:
            return names_in(reply), reply["recommended_hyperparameters"]["is_hierarchical_reduce"]
    raise AssertionError("it does not end")


def test_two_models_of_mixed_dtypes_at_once(service):
    first = tensors(a=(2, "f32"), b=(4, "f16"), c=(3, "f32"), d=(6, "f16"), e=(5, "f32"), f=(10, "bf16"))
    second = tensors(a=(5, "bf16"), b=(1, "f32"), c=(5, "bf16"), d=(4, "f32"), e=(10, "bf16"))
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(tune, [service] * 2, ["first", "second"], [first, second], ["", "ebdca"]))
    assert results == [(["ac", "bd", "e", "f"], False), (["e", "bd", "ca"], False)]


def test_without_bucketing_each_dtype_is_one_bucket(service):
    declared = tensors(a=(100, "f32"), b=(1, "f16"), c=(100, "f32"))
    reply = service.post("register_tensors", model_name="whole", tensor_list=declared, whether_to_bucket=False)
    assert names_in(reply) == ["ac", "b"]
    as_a_double = {"bucket_size": int(float(reply["recommended_hyperparameters"]["bucket_size"]))}
    assert service.post("report_metrics", **REPORT | {"model_name": "whole", "hyperparameters": as_a_double}) == {}


def test_reports_that_name_no_setting_are_of_the_last_answer(service):
    """The client reports in each iteration, and asks in every third."""
    declared = tensors(a=(1, "f32"), b=(1, "f32"), c=(1, "f32"), d=(1, "f32"))
    who = {"model_name": "terse", "whether_to_tune_hierarchy": False, "rank": 0}
    reply = service.post("register_tensors", **who, tensor_list=declared)
    for step in range(100):
        speed = 2.0 if names_in(reply) == ["ab", "cd"] else 1.0
        service.post("report_metrics", **who, train_iter=step, speed=speed, hyperparameters={})
        if step % 3 == 2 and (reply := service.post("ask_hyperparameters", **who, train_iter=step))[DONE]:
            break
    assert reply[DONE] and names_in(reply) == ["ab", "cd"]


def ready(order):
    """As Bagua's telemetry sends them: with no model's name, and times in whole milliseconds."""
    now = 1_700_000_000_000
    common = {"trace_id": 2**127, "action": "tensor_ready", "start_time": now, "end_time": now}
    return [common | {"tensor_name": name} for name in order]


def test_baguas_ranks_always_get_the_same_buckets(service):
    """Each has a name of its own for the model, measures its own speed, and may start late."""
    declared, names = tensors(**dict.fromkeys("wxyz", (1, "f32"))), ["Net_140230000000016", "Net_139910000000432"]
    service.post("register_tensors", model_name="theirs", job_id="other", tensor_list=declared)
    replies = []
    for rank, name in enumerate(names):
        service.post("register_tensors", model_name=name, tensor_list=declared, whether_to_bucket=True)
        replies.append(service.post("ask_hyperparameters", model_name=name, rank=rank, train_iter=0))
        assert service.post("report_tensor_execution_order", spans=ready("zyxwzy")) == {}
    for step in range(100, 20_000, 100):
        assert replies[0] == replies[1]
        if replies[0][DONE]:
            break
        for rank, name in enumerate(names):
            who, used = {"model_name": name, "rank": rank, "train_iter": step}, replies[rank]
            speed = 2.0 if len(names_in(used)) == 2 + 2 * rank else 1.0
            service.post("report_metrics", **who, speed=speed, hyperparameters=used["recommended_hyperparameters"])
            replies[rank] = service.post("ask_hyperparameters", **who)
    assert replies[0][DONE] and names_in(replies[0]) == ["zy", "xw"]
    assert names_in(service.post("ask_hyperparameters", **ASK | {"model_name": "theirs"})) == ["wxyz"]


@pytest.mark.parametrize("name", ["again", "Again_140230000000016"])
def test_bagua_registers_other_tensors_when_its_algorithm_resets(service, name):
    for step, order in enumerate(["pq", "q"]):
        service.post("register_tensors", model_name=name, tensor_list=tensors(**dict.fromkeys(order, (1, "f32"))))
        assert names_in(service.post("ask_hyperparameters", model_name=name, rank=0, train_iter=step)) == [order]


def registration(tensor_list, name="new"):
    return {"model_name": name, "tensor_list": tensor_list}


BAD = [
    ("ask_hyperparameters", b"", 400, "not valid JSON"),
    ("ask_hyperparameters", b"\xff\xfe{", 400, "not valid JSON"),
    ("ask_hyperparameters", b"[" * 10**5, 400, "recursion"),
    ("ask_hyperparameters", b"[]", 422, "object"),
    ("ask_hyperparameters", {"model_name": "known", "rank": 0}, 422, "train_iter"),
    ("ask_hyperparameters", ASK | {"rank": True}, 422, "rank"),
    ("ask_hyperparameters", ASK | {"rank": -1}, 422, "rank"),
    ("ask_hyperparameters", ASK | {"train_iter": 10**30}, 422, "train_iter"),
    ("ask_hyperparameters", ASK | {"model_name": "other"}, 404, "register_tensors"),
    ("ask_hyperparameters", ASK | {"model_name": "a\nb"}, 422, "printable"),
    ("ask_hyperparameters", ASK | {"model_name": "\ud800"}, 400, "not valid JSON"),
    ("report_metrics", REPORT | {"speed": float("nan")}, 422, "speed"),
    ("report_metrics", json.dumps(REPORT).replace("1.0", "1e999"), 422, "speed"),
    ("report_metrics", REPORT | {"speed": 10**400}, 422, "speed"),
    ("report_metrics", REPORT | {"speed": "1"}, 422, "speed"),
    ("report_metrics", REPORT | {"hyperparameters": {"bucket_size": -1}}, 422, "hyperparameters.bucket_size"),
    ("report_tensor_execution_order", {}, 422, "spans"),
    ("report_metrics", REPORT | {"hyperparameters": {"buckets": [[{"name": "b"}]]}}, 409, "'b' is not registered"),
    ("report_tensor_execution_order", {"model_name": "known", "spans": [{}]}, 422, "spans.0.tensor_name"),
    ("register_tensors", registration([]), 422, "tensor_list"),
    ("register_tensors", registration(tensors(a=(1, "f7"))), 422, "'f7' is not one of"),
    ("register_tensors", registration(tensors(a=(-1, "f32"))), 422, "tensor_list.0.num_elements"),
    ("register_tensors", registration(ONE * 2), 422, "'a' 2 times"),
    ("register_tensors", registration(ONE * 20_001), 422, "at most 20000"),
    ("register_tensors", registration(tensors(a=(2, "f32")), "known") | {"job_id": "x"}, 409, "other tensors"),
    ("register_tensors", 5 * MIB, 413, "limit"),
    ("register_tensors", [MIB] * 20, 413, "limit"),
    ("nothing", {}, 404, "Not Found"),
]


@pytest.mark.parametrize(("route", "body", "status", "cause"), BAD, ids=range(len(BAD)))
def test_a_bad_request_gets_its_cause(service, route, body, status, cause):
    """A number stands for so many bytes, and a list of them for chunks."""
    body = bytes(body) if isinstance(body, int) else map(bytes, body) if isinstance(body, list) else body
    answered, reply = service.send(route, body)
    assert (answered, cause in reply["detail"]) == (status, True), reply
    assert names_in(service.post("ask_hyperparameters", **ASK)) == ["a"]


def test_a_length_that_is_only_announced(service):
    assert service.send("register_tensors", b"{", {"Content-Length": str(2**40)})[0] == 413


def test_chunks_and_a_byte_order_mark(service):
    assert service.send("ask_hyperparameters", iter([b"\xef\xbb\xbf", json.dumps(ASK).encode()]))[0] == 200


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        ("Origin", "https://page.example", 403),
        ("Origin", "null", 403),
        ("Sec-Fetch-Site", "cross-site", 403),
        ("Host", "page.example:80", 403),
        ("Content-Type", "text/plain", 415),
        ("Host", "localhost:1", 200),
    ],
)
def test_web_pages_are_refused(service, header, value, status):
    assert service.send("ask_hyperparameters", ASK, {header: value})[0] == status


def test_the_token_and_the_limit_on_models(tmp_path):
    with Service(tmp_path / "state.sqlite", "--max-models", 1, token="secret") as service:
        for given in ("", "Bearer secre", "secret", "Bearer \xe9", "Basic \xe9", "Basic c2VjcmV0"):
            status, reply = service.send("register_tensors", registration(ONE), {"Authorization": given})
            assert status == 401 and "secret" not in reply["detail"]
        assert service.send("register_tensors", registration(ONE), {"Host": "tuner.example"})[0] == 200
        assert service.send("register_tensors", registration(ONE), {"Authorization": "Basic bWU6c2VjcmV0"})[0] == 200
        status, reply = service.send("register_tensors", registration(ONE, "more"))
        assert status == 409 and "--max-models" in reply["detail"]
    assert b"secret" not in (tmp_path / "state.sqlite").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "token", "words"),
    [
        (["--host", "0.0.0.0"], "", "needs a token"),
        (["--host", "192.0.2.1"], " ", "needs a token"),
        (["--host", "0.0.0.0"], "secret", "would bind 0.0.0.0"),
        ([], "", "would bind 127.0.0.1"),
        (["--port", "70000"], "", "0 to 65535"),
    ],
)
def test_only_loopback_goes_without_a_token(monkeypatch, arguments, token, words):
    def bind_nothing(address, family):
        raise OSError(f"would bind {address[0]}")

    monkeypatch.setattr(socket, "create_server", bind_nothing)
    monkeypatch.setenv("APIR_TUNE_TOKEN", token)
    with pytest.raises(apir.Error, match=words):
        serve(*arguments)


def database(path, script):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    return path


def test_version_1_opens_and_goes_on(tmp_path):
    path = database(tmp_path / "state", Path(__file__).with_name("state_version1.sql").read_text())
    with contextlib.closing(TunerStore(path, 10)) as store:
        with store.tuner("finished") as tuner:
            assert tuner.register("") == Advice(Setting(4096), is_final=True)
        with store.tuner("halfway") as tuner:
            assert [each.name for each in tuner.ordered] == ["c", "b", "a"]
            assert len(tuner.searched) == len(tuner.finals) == len(tuner.measured) == 1
            for step in range(100, 130):
                tuner.report("job", step, tuner.advice.setting, 2.0 if tuner.advice.setting == Setting(4096) else 1.0)
            assert tuner.advice == Advice(Setting(4096), is_final=True)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("CREATE TABLE mine (x)", "another program's"),
        (f"PRAGMA application_id = {int.from_bytes(b'apir')}; PRAGMA user_version = 2", "version 2"),
        (None, "not a database"),
    ],
)
def test_another_file_is_left_alone(tmp_path, script, words):
    path = tmp_path / "state"
    database(path, script) if script else path.write_text("my notes\n" * 100)
    before = path.read_bytes()
    with pytest.raises(apir.Error, match=words):
        TunerStore(path, 10)
    assert path.read_bytes() == before
