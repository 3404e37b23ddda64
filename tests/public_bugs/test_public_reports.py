"""Each re-created public report: its fixed run passes, and the first finding about its broken run is the answer."""

import pytest
from runner import CASES, train_all
from score import score


@pytest.fixture(scope="module")
def trained(request, tmp_path_factory):
    """Trains the selected cases in one launch."""
    out = tmp_path_factory.mktemp("reports")
    train_all([item.callspec.params["name"] for item in request.session.items if item.path == request.path], out)
    return out


@pytest.mark.parametrize("name", CASES)
def test_the_first_finding_names_the_fault(trained, name):
    result, detail = score(CASES[name], trained / name)
    reports = [path.read_text() for path in sorted((trained / name).glob("*.txt"))]
    assert result == "right", "\n\n".join([detail, CASES[name].train.__doc__, *reports])
