import pytest
from hypothesis import settings

from support.models import create_byte_tokenizer, create_tiny_model, save_model

pytest_plugins = ["support.requirements", "support.fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--engine", choices=["local", "vllm"], default="local")


@pytest.fixture(scope="session", autouse=True)
def isolate_state_directory(tmp_path_factory):
    """Keep the records of trusted runs out of the home directory, in subprocesses too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def engine_kind(request):
    return request.config.getoption("--engine")


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    return save_model(
        tmp_path_factory.mktemp("model"), create_tiny_model(), create_byte_tokenizer()
    )
