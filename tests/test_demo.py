import pytest
from support import ROOT, run_python


@pytest.mark.wine
def test_the_demo_finds_its_three_faults():
    status, output = run_python(ROOT, "scripts/demo.py")
    assert status == 0 and "All 6 batches loaded" in output
    for found in ("dataset.transforms[2] is a lambda", "0013.jpg", "image file is truncated", "0005.jpg", "greyscale"):
        assert found in output
