"""Real processes, really killed. Dropout is on throughout."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest
from prefect.client.orchestration import get_client
from prefect.settings import get_current_settings
from prefect.states import Cancelling

from tests.support.lab import Lab
from tests.support.waiting import eventually
from tuneloop.errors import RunError, TransientError
from tuneloop.flows import session
from tuneloop.launch.job import JobFolder
from tuneloop.launch.launchers import free_port
from tuneloop.launch.tether import Tethered

STEPS = 40


@pytest.fixture(scope="module")
def prefect(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "params.yaml").touch()
    with session(folder):
        yield get_current_settings().api.url


def on_two_ranks(lab, **train):
    train = {"steps": STEPS, "checkpoint_steps": 2, "validation_steps": 99, "batch_size": 4, **train}
    return lab.use("gpt2").set(train=train, launch={"backend": "local", "processes": 2, "micro_batch_size": 1})


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Command:
    """A `tuneloop` command, and every process that it has been seen to start."""

    def __init__(self, lab, *arguments):
        self.lab, self.seen = lab, set()
        self.earlier = set(self.attempts())
        self.process = psutil.Popen(
            ["tuneloop", *arguments], cwd=lab.root, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    def attempts(self):
        return sorted(self.lab.project.workplace("tiny").glob("train-*/attempt-*/events.jsonl"))

    def after_step(self, step, attempt=1):
        """Wait until an attempt of this command has got that far, and return its workers."""

        def reached():
            assert self.process.poll() is None, self.process.communicate()
            ours = [path for path in self.attempts() if path not in self.earlier][attempt - 1 : attempt]
            return any(
                getattr(event, "step", 0) >= step for path in ours for event in JobFolder(path.parent).new_events()
            )

        eventually(reached, 240)
        family = self.process.children(recursive=True)
        self.seen.update(family)
        return sorted(
            (child for child in family if "RANK" in child.environ()), key=lambda child: child.environ()["RANK"]
        )

    def leaves_nothing_behind(self):
        eventually(lambda: not any(map(alive, [*self.seen, self.process])), seconds=10)
        return self.process.communicate()[1]

    def result(self):
        stdout, stderr = self.process.communicate(timeout=300)
        assert self.process.returncode == 0, stderr
        return json.loads(stdout)["tiny"], stderr


@pytest.fixture
def start():
    # Tests that run in the background ignore SIGINT, and so would the commands that they start.
    commands, handler = [], signal.signal(signal.SIGINT, signal.default_int_handler)

    def start(*arguments):
        commands.append(Command(*arguments))
        return commands[-1]

    yield start
    signal.signal(signal.SIGINT, handler)
    for command in commands:
        if command.process.poll() is None:
            command.process.kill()


def freeze_in_mid_checkpoint(lab, workers):
    while True:
        [draft] = eventually(lambda: list(lab.project.workplace("tiny").glob("train-*/checkpoints/draft")), pause=0)
        for worker in workers:
            worker.suspend()
        time.sleep(0.05)
        if draft.exists():
            return
        for worker in workers:
            worker.resume()


@pytest.mark.parametrize(
    "train", [{"strategy": "ddp"}, {"strategy": "fsdp"}, {"deepspeed": {"stage": 3}}], ids=["ddp", "fsdp", "zero3"]
)
def test_kills_end_in_the_weights_of_an_undisturbed_run(
    lab, tmp_path, models, empty_registry, start, prefect, monkeypatch, train
):
    undisturbed = on_two_ranks(Lab(tmp_path / "undisturbed", models, empty_registry), **train).train()
    monkeypatch.setenv("PREFECT_API_URL", prefect)
    first = start(on_two_ranks(lab, **train), "run", "--json")
    first.after_step(3)
    first.process.kill()
    first.leaves_nothing_behind()

    second = start(lab, "run", "--json")
    workers = second.after_step(12)
    freeze_in_mid_checkpoint(lab, workers)
    workers[0].kill()
    workers[1].resume()
    result, stderr = second.result()

    assert (result["weights_sha256"], "ended by signal 9" in stderr) == (undisturbed.weights_sha256, True)
    summary = lab.train()
    assert len(summary.history.launches) == 3
    assert [step.loss for step in summary.history.steps] == [step.loss for step in undisturbed.history.steps]
    connection = lab.versions.connection
    assert len(connection.client.search_runs([connection.experiment("tiny")])) == 1
    # Two ranks shared the evaluation.
    assert [row["inputs"] for row in lab.lines("predictions.jsonl")] == [
        row["inputs"] for row in lab.lines("data/test.jsonl")
    ]


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_no_process_outlives_its_run_and_no_step_is_lost(lab, start, how, status):
    """With a temporary Prefect server, which must go too. SIGTERM is how Prefect cancels a deployment's run."""
    command = start(on_two_ranks(lab, steps=9999, checkpoint_steps=None, validation_steps=9999), "run")
    command.after_step(3)
    command.process.send_signal(how)
    assert "Traceback" not in command.leaves_nothing_behind()
    assert command.process.returncode == status
    [saved] = lab.project.workplace("tiny").glob("train-*/checkpoints/step-*")
    assert int(saved.name[5:]) == JobFolder(command.attempts()[0].parent).new_events()[-1].step


def test_a_cancel_in_prefect_ends_the_run(lab, start, prefect, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", prefect)
    command = start(lab.set(train={"steps": 99_999}, launch={"backend": "local"}), "run")
    command.after_step(1)
    with get_client(sync_client=True) as client:
        run = max(client.read_flow_runs(), key=lambda run: run.created)
        client.set_flow_run_state(run.id, Cancelling())
        assert "cancelled in Prefect" in command.leaves_nothing_behind()
        assert client.read_flow_run(run.id).state.name == "Cancelled"


@pytest.mark.parametrize("victim", ["tether", "launcher"])
def test_killing_a_process_in_between_leaves_no_worker(tmp_path, victim):
    stubborn = "import subprocess; subprocess.run(['sleep', '600'], start_new_session=True)"
    command = ["sleep", "600"] if victim == "tether" else [sys.executable, "-c", stubborn]
    tethered = Tethered(command, {}, tmp_path / "log")
    tether = psutil.Process(tethered.process.pid)
    [worker] = eventually(lambda: [child for child in tether.children(recursive=True) if child.name() == "sleep"])
    (tether if victim == "tether" else worker.parent()).kill()
    eventually(lambda: not alive(worker), seconds=10)
    tethered.stop()


def test_a_hung_rank_is_noticed(lab, start):
    on_two_ranks(lab, steps=9999).set(launch={"hang_minutes": 0.05, "launcher": "accelerate"})
    command = start(lab, "stage", "train", "tiny")
    command.after_step(1)[1].suspend()
    command.process.wait(60)
    assert "made no progress for 0.05 minutes" in command.leaves_nothing_behind()


def test_the_error_is_the_failing_ranks_own(lab, monkeypatch):
    (lab.root / "site").mkdir()
    (lab.root / "site/sitecustomize.py").write_text(
        "import os\n"
        "if os.environ.get('RANK') == '1':\n"
        "    import torch\n"
        "    torch.nn.utils.clip_grad_norm_ = lambda *_: 1 / 0\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(lab.root / "site"))
    with pytest.raises(RunError, match=r"^Worker 1 failed: ZeroDivisionError") as caught:
        on_two_ranks(lab).train("launch.launcher=deepspeed")
    assert not isinstance(caught.value, TransientError)


@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed", "accelerate"])
def test_two_nodes_train_as_one(lab, start, launcher):
    lab.train()
    alone = lab.column("loss")
    launch = {
        "backend": "local",
        "launcher": launcher,
        "nodes": 2,
        "rendezvous": f"127.0.0.1:{free_port()}",
        "threads": 1,
    }
    other = start(lab.set(launch=launch), "join", "tiny")
    [launched] = lab.train(force=True).history.launches
    assert (launched.processes, other.process.wait(60)) == (2, 0)
    assert lab.column("loss") == pytest.approx(alone, rel=1e-4)


def test_a_node_that_fails_to_start_fails_the_run_with_its_own_error(lab, start, monkeypatch):
    lab.set(launch={"backend": "local", "nodes": 2, "rendezvous": f"127.0.0.1:{free_port()}"})
    with monkeypatch.context() as misconfigured:
        misconfigured.setenv("GLOO_SOCKET_IFNAME", "nosuch0")
        start(lab, "join", "tiny")
    with pytest.raises(RunError, match=r"(?s)Worker 1 failed.*nosuch0.*workers-1\.log"):
        lab.train()
