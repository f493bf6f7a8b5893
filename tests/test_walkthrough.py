"""The manual's worked example, run as it is written."""

import os
import re
import sys
from pathlib import Path

import pytest

import studies
from glyphscope.tables import read_table


@pytest.mark.slow
@pytest.mark.parametrize("version", studies.list_example_versions("walkthrough"))
def test_walkthrough_commands_produce_documented_output(tmp_path, version):
    page = (studies.ROOT / "docs/walkthrough.md").read_text("utf-8")
    [commands, expected_output] = (
        "".join(re.findall(f"```{language}\n(.*?)```", page, re.DOTALL))
        for language in ("sh", "text")
    )
    studies.copy_example("walkthrough", version, tmp_path / "examples/walkthrough")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    process = studies.run_and_check(
        ["bash", "-ec", commands], tmp_path, env=os.environ | {"PATH": path}
    )
    assert [line for line in expected_output.splitlines() if line not in process.stdout] == []
    counts = [len(list(tmp_path.glob(f"clean/{part}/*/*.png"))) for part in ("train", "test")]
    assert counts == [800 - 20, 200 + 20]
    corrected = (tmp_path / "scans/train/3/0007.png").read_bytes()
    assert corrected in [file.read_bytes() for file in tmp_path.glob("clean/train/0/*")]

    predictions = read_table(tmp_path / "predictions.csv")
    assert len(predictions) == 220
    accepted = predictions[predictions["accepted"]]
    assert len(accepted) > 200
    assert (accepted["predicted"] != accepted["id"].str[0]).mean() < 0.05

    arguments = "train", "study", "-o", "all.npz", "--no-cnn", "--probabilities", "held-out.csv"
    studies.run_glyphscope(tmp_path, *arguments)
    labels = read_table(tmp_path / "held-out.csv").set_index("id")["label"]
    assert labels["train/3/0007.png"] == "0" and "train/8/blank.png" not in labels
