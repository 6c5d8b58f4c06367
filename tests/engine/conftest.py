import pytest

from tests.support.toy_model import ToyModel
from tokenmill.engine.engine import Engine, EngineOptions


@pytest.fixture
def start():
    """Starts an engine on a model, and stops it after the test."""
    engines = []

    def start_engine(model=None, **options):
        engines.append(Engine(model or ToyModel(), EngineOptions(**options)))
        return engines[-1]

    yield start_engine
    for engine in engines:
        engine.shutdown()
