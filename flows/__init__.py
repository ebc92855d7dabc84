"""tuneloop's Python API. See docs/python.md."""

from tuneloop.flows.retraining import retrain
from tuneloop.flows.server import session
from tuneloop.stages.result import Result

__all__ = ["Result", "retrain", "session"]
