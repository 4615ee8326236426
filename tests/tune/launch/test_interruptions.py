import contextlib
import multiprocessing
import os
import signal
import threading
import time

import psutil
import pytest

from apir.tune.launch.nodes import Nodes, free_port
from apir.tune.launch.supervisor import SupervisedJob
from apir_tools.tune import main


@contextlib.contextmanager
def started(argv):
    """The command, in a process that can be killed."""

    def run():
        # Tests that run in the background inherit an ignored SIGINT.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os._exit(main(argv))

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def on_two_nodes(project, *modes, **changes):
    project.write(search={"own": {"mode": list(modes)}}, nodes=2, master=f"127.0.0.1:{free_port()}", **changes)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_killed_search_leaves_nothing_and_resumes(project, number):
    # With "wait", one process ignores SIGTERM.
    project.write(search={"own": {"mode": ["fine", mode := "wait" if number == signal.SIGKILL else "hang"]}})
    with started(project.argv()) as search:
        wait_until(lambda: project.lines("waiting"))
        family = psutil.Process(search.pid).children(recursive=True)
        assert len(project.survivors()) == 2
        os.kill(search.pid, number)
        wait_until(lambda: not search.is_alive())
        assert number == signal.SIGKILL or (search.exitcode == 128 + number and not project.survivors())
    (project.folder / "go").touch()
    assert project.search() == 0 and not project.survivors()
    assert [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE] == []
    assert [(row["trial"], row["mode"], row["status"]) for row in project.history()] == [
        ("1", "fine", "ok"),
        ("2", mode, "ok"),
    ]
    assert sum("fine" in call for call in project.lines("calls")) == 1


def test_two_nodes_agree(project):
    # Only the last rank fails. The first would wait for two minutes.
    on_two_nodes(project, "fine", "crash", "oom")
    statuses = []
    other = threading.Thread(target=lambda: statuses.append(main(project.argv("--node-rank", "1"))))
    other.start()
    statuses.append(main(project.argv("--node-rank", "0")))
    other.join()
    assert statuses == [0, 0]
    fine, crash, oom = project.history()
    assert (fine["status"], fine["dp"], crash["status"], oom["status"]) == ("ok", "2", "crashed", "out_of_memory")
    assert crash["reason"].startswith("node 1: rank 1 exited") and oom["reason"].startswith("node 1: ")
    assert "[rank 1] RuntimeError" in (project.output / "trials/002-node1.log").read_text()
    assert "--node-rank=1" in (project.output / "best-node1/run.sh").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_node_ends_the_search_and_blames_no_candidate(project, lost):
    on_two_nodes(project, "hang", node_timeout=3)
    with started(project.argv("--node-rank", "0")) as first, started(project.argv("--node-rank", "1")) as second:
        wait_until(lambda: len(project.lines("waiting")) == 2)
        (first, second)[lost].kill()
        wait_until(lambda: not first.is_alive() and not second.is_alive() and not project.survivors())
        assert (first, second)[1 - lost].exitcode == 1
    assert [row["status"] for row in project.history()] == ["not_tried"]


def test_ranks_that_fail_because_another_node_has_measured_enough(project, monkeypatch):
    def poll(processes):
        """The other node's word comes as the job exits."""
        while (status := real(processes)) is None:
            time.sleep(0.02)
        return status

    real = SupervisedJob.poll
    monkeypatch.setattr(SupervisedJob, "poll", poll)
    monkeypatch.setattr(Nodes, "stopped_by", lambda nodes: (0, "ok"))
    assert project.search(search={"own": {"mode": "late"}}) == 0 and project.history()[0]["metric"] == "1003.0"


def listening(process):
    return {each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN}


def test_a_name_that_resolves_to_loopback_is_not_widened():
    """The resolver takes 127.257 for 127.0.1.1, as Debian does the machine's own name."""
    before = listening(psutil.Process())
    with pytest.warns(UserWarning, match="no other machine can reach"):
        nodes = Nodes(2, 0, ("127.257", free_port()), 5)
    assert listening(psutil.Process()) - before == {"127.0.1.1"}
    nodes.leave()


@pytest.mark.slow
def test_the_store_of_a_trial_listens_on_loopback_alone(project):
    project.write(search={"own": {"mode": "hang"}}, launcher=None)
    with started(project.argv()) as search:
        wait_until(lambda: project.lines("waiting"))
        assert set().union(*map(listening, psutil.Process(search.pid).children(recursive=True))) == {"127.0.0.1"}
    wait_until(lambda: not project.survivors())


def test_nodes_with_different_configs_refuse(project):
    on_two_nodes(project, "fine")
    (other := project.config.with_name("other.json")).write_text(project.config.read_text().replace("fine", "other"))
    with started(["search", str(other), "--output", str(project.output), "--node-rank", "1"]):
        assert project.search("--node-rank", "0") == 1
    assert "differ in search" in project.err and not project.lines("calls")
