from unittest import mock

import pytest

from apir.dialect.base import forget_signatures
from apir.dialect.decompose import DECOMPOSITIONS
from apir.dialect.rule import RULES


@pytest.fixture
def own_rules():
    """What a test declares ends with the test."""
    with mock.patch.dict(RULES), mock.patch.dict(DECOMPOSITIONS):
        yield
    forget_signatures()
