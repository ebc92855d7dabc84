"""`reproduce`, `gc` and `ui`."""

import os
import shutil
import socket

import pytest

from tests.support.lab import NAME, shell, tickets
from tests.test_foreign_files import ACCELERATE
from tuneloop.flows import retrain
from tuneloop.stages.run import exclusively
from tuneloop.versioning.commit import repository


def test_a_version_is_rebuilt_after_its_data_and_params_have_been_rewritten(lab, prefect, tmp_path):
    lab.set(data={"train": "data/tr*.jsonl", "test": str(lab.root / "data/test.jsonl")}).under_dvc()
    lab.write("data/train.jsonl", tickets(70))
    first = retrain(NAME, project=lab.root)
    lab.write("data/train.jsonl", tickets(60, seed=3))
    lab.write("data/tree.jsonl", tickets(9, seed=4))
    lab.write("data/test.jsonl", tickets(70))
    lab.set(train={"steps": 2, "seed": 7})
    workspace = {
        file: file.stat().st_mtime_ns
        for top in ("data", "artifacts", ".tuneloop/store")
        for file in (lab.root / top).rglob("*")
    }

    found = lab.command("reproduce", NAME, 1, "--json")
    assert (found["identical"], found["reproduced_sha256"], found["differences"]) == (True, first.weights_sha256, [])
    assert workspace == {file: file.stat().st_mtime_ns for file in workspace}
    assert (len(lab.versions.all()), list(lab.project.state.glob("jobs/*"))) == (1, [])

    with repository(lab.project) as repo, repo.config.edit() as config:
        config["core"]["remote"], config["remote"]["shared"] = "shared", {"url": str(tmp_path / "remote")}
    with repository(lab.project) as repo:
        repo.push(["data.dvc"])
    shutil.rmtree(lab.root / ".dvc/cache")
    output = lab.command("reproduce", NAME, 1, "-S", "train.warmup=2", status=1)
    assert all(
        text in output for text in ("weights differ", "train.warmup was 0.05, and is 2", "losses part at step 2")
    )
    shutil.rmtree(tmp_path / "remote")
    assert "data/test.jsonl and 1 more cannot be restored" in lab.command("reproduce", NAME, 1, status=1)


def test_a_reward_function_and_a_config_file_come_back_from_git(lab):
    (lab.root / "accelerate.yaml").write_text("distributed_type: 'NO'\nmixed_precision: 'no'\n")
    lab.on_rewards().set(train={"accelerate_config": "accelerate.yaml", "steps": 2})
    for command in (["init"], ["add", "rewards.py", "accelerate.yaml"], ["commit", "-m", "first"]):
        shell("git", *command, cwd=lab.root)
    lab.run()
    lab.reward("return 0")
    (lab.root / "accelerate.yaml").write_text(ACCELERATE)
    assert lab.command("reproduce", NAME, 1, "--json")["identical"]


def test_data_outside_the_project_must_be_as_it_was(lab, tmp_path):
    shutil.move(lab.root / "data/train.jsonl", tmp_path)
    lab.run("data.train=../train.jsonl")
    assert "are identical" in lab.command("reproduce", NAME, 1)
    lab.write("../train.jsonl", tickets(9))
    assert "contents of data.train are not those" in lab.command("reproduce", NAME, 1, status=1)


def test_gc_frees_only_what_nothing_needs(lab):
    def stored():
        return {
            path.relative_to(lab.root).as_posix()
            for top in ("store/*/*", "work/*/train-*")
            for path in lab.project.state.glob(top)
        }

    def gc(*options):
        return {each["path"] for each in lab.command("gc", "--json", *options)["removed"]}

    lab.run()
    first = stored()
    with pytest.raises(Exception, match="at step"):
        lab.run("train.learning_rate=1e30")
    lab.run("train.steps=2")
    [cut_short] = [path for path in stored() if "/train-" in path and not (lab.root / path / "finished").exists()]
    os.utime(lab.root / cut_short)
    everything = stored()
    assert gc() == set()

    with exclusively(lab.project, NAME):
        lab.until("train")
        in_use = {path for path in first if "store/train" in path or "store/prepare" in path}
        lab.until("evaluate", "train.steps=2")
        assert not any(path in in_use or "/work/" in path for path in gc("--older-than", "0", "--dry-run"))

    (lab.project.state / "jobs/killed").mkdir()
    listed = gc("--older-than", "0", "--dry-run")
    assert stored() == everything
    assert gc("--older-than", "0") == listed == everything - stored() | {".tuneloop/jobs/killed"}
    assert (sorted(path.split("/")[2] for path in stored()), cut_short in stored()) == (
        ["evaluate", "prepare", "tiny", "train"],
        True,
    )
    assert (lab.ran("train.steps=2"), len(lab.served().predict(["Hello"]))) == ([], 1)
    assert "such as 30m" in lab.command("gc", "--older-than", "soon", status=2)


def test_ui_points_to_a_teams_servers_and_refuses_a_port_in_use(lab, prefect, prefect_server, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Name another with --mlflow-port" in lab.command("ui", "--mlflow-port", taken.getsockname()[1], status=2)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://me:hunter2@127.0.0.1:1")
    output = lab.command("ui")
    assert ("http://***@127.0.0.1:1" in output, prefect_server.api.url.removesuffix("/api") in output) == (True, True)
