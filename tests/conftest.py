import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

for name in [name for name in os.environ if name.startswith(("MLFLOW_", "PREFECT_", "DVC_", "AWS_", "WANDB_"))]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_EC2_METADATA_DISABLED="true",
    GIT_AUTHOR_NAME="test",
    GIT_AUTHOR_EMAIL="test@example.invalid",
    GIT_COMMITTER_NAME="test",
    GIT_COMMITTER_EMAIL="test@example.invalid",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
)

from tuneloop.launch import BACKENDS  # noqa: E402

BACKENDS.paths["inline"] = "tests.support.inline:InlineBackend"
settings.register_profile("quick", max_examples=50, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from tests.support.models import TinyModels

    return TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def empty_registry(tmp_path_factory):
    """Creating MLflow's tables takes seconds, so projects start from a copy."""
    from mlflow import MlflowClient

    database = tmp_path_factory.mktemp("registry") / "mlflow.db"
    MlflowClient(f"sqlite:///{database}").search_experiments()
    return database


@pytest.fixture
def lab(tmp_path, models, empty_registry):
    from tests.support.lab import Lab

    return Lab(tmp_path / "project", models, empty_registry)
