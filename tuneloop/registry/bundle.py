"""Packs a model so that MLflow alone can load it."""

import json
import tempfile
import warnings
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from tuneloop.config.schema import EvaluateParams
from tuneloop.data import SPEC
from tuneloop.registry import lineage
from tuneloop.registry.lineage import Lineage
from tuneloop.registry.runs import Run
from tuneloop.registry.versions import BUNDLE, WEIGHTS

HERE = Path(__file__).parent
REQUIRED = ("mlflow", "torch", "transformers", "tokenizers", "safetensors", "jinja2")


def upload(run: Run, weights: Path, origin: Lineage, evaluate: EvaluateParams) -> str:
    """Returns the model's URI."""
    with tempfile.TemporaryDirectory() as scratch, run.connection.errors():
        folder = Path(scratch, BUNDLE)
        with warnings.catch_warnings(record=True) as raised:
            _save_without_weights(folder, evaluate, origin.libraries, gives_scores(weights))
        # MLflow points out, past any filter, that it will not check inputs. That is as intended.
        for warning in raised:
            if "type hint" not in str(warning.message):
                warnings.warn(warning.message, stacklevel=1)
        origin.write(folder / lineage.FILE)
        run.client.log_artifacts(run.id, str(folder), BUNDLE)
        run.client.log_artifacts(run.id, str(weights), WEIGHTS)
    return f"{run.artifact_uri}/{BUNDLE}"


def requirements(trained_with: Mapping[str, str]) -> list[str]:
    """Without local labels such as `+cpu`, which no index offers under that name."""
    return [f"{name}=={(trained_with.get(name) or metadata.version(name)).partition('+')[0]}" for name in REQUIRED]


def gives_scores(weights: Path) -> bool:
    """Read without the runtime, which would load torch."""
    return bool(json.loads((weights / SPEC).read_bytes()).get("scorer"))


def _save_without_weights(folder: Path, evaluate: EvaluateParams, libraries: Mapping[str, str], scorer: bool) -> None:
    """An empty folder stands in for the weights, which saves copying them once before they are uploaded."""
    import mlflow.pyfunc
    from mlflow.models import Model, ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    stand_in = folder.with_name("empty") / "model"
    stand_in.mkdir(parents=True)
    mlflow.pyfunc.save_model(
        path=str(folder),
        python_model=str(HERE / "pyfunc.py"),
        artifacts={"model": str(stand_in), "runtime": str(HERE.parent / "runtime.py")},
        pip_requirements=requirements(libraries),
    )
    decoding = [
        ParamSpec("max_new_tokens", "long", evaluate.max_new_tokens),
        ParamSpec("num_beams", "long", evaluate.num_beams),
        ParamSpec("temperature", "double", evaluate.temperature),
        ParamSpec("top_p", "double", 1.0),
        ParamSpec("seed", "long", None),
    ]
    params = ParamSchema([*([] if scorer else decoding), ParamSpec("batch_size", "long", 16)])
    model = Model.load(str(folder))
    signature = model.signature
    assert signature
    model.signature = ModelSignature(signature.inputs, Schema([ColSpec("double" if scorer else "string")]), params)
    model.signature._is_signature_from_type_hint = True
    model.model_size_bytes = None
    model.save(str(folder / "MLmodel"))
