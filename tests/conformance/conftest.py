import pytest

from .trial import Trial


@pytest.fixture
def trial(request: pytest.FixtureRequest) -> Trial:
    return Trial(request.param, request)
