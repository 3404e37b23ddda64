"""Where no rule fits, `check` records both runs once more with every module."""

import gradparity
import pytest
from checking import Checked, torchrun


@pytest.mark.basic
def test_an_unexplained_difference_is_narrowed_to_its_module(tmp_path):
    checked = Checked(tmp_path, torchrun("stem_backward.py"), "--steps", "1")
    finding = checked.fails("backward_divergence")
    assert (finding["module"], finding["module_class"]) == ("stem", "Swish"), checked
    assert "the first runs left the difference unexplained" in checked.notes
    assert checked.run["captures"]["candidate"].endswith("finer-candidate")

    out = tmp_path / "gradparity-check"
    assert gradparity.diff(out / "reference", out / "candidate").cause == "unexplained"
    captures = [prefix + name for prefix in ("", "finer-") for name in ("candidate", "reference")]
    assert {path.name for path in out.iterdir()} == {name + suffix for name in captures for suffix in ("", ".log")}
