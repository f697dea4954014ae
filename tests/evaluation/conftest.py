import pytest

from tests.evaluation.parrot import save_parrot


@pytest.fixture(scope="session")
def parrot(tmp_path_factory):
    return save_parrot(tmp_path_factory.mktemp("parrot"))
