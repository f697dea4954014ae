import json
import os
import subprocess
import sys
import tarfile

from tests import ROOT

SCRIPT = ROOT / "bench" / "gpu.sh"


def test_the_dry_run_goes_through_every_part(tmp_path):
    # pytest-benchmark switches itself off where it sees xdist's variables.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    settings = {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([SCRIPT, "--dry-run", tmp_path], env=inherited | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
    assert [line.split(":")[0] for line in (tmp_path / "summary.txt").read_text().splitlines()] == [
        "checks",
        "default",
        "tests",
        "losses",
        "steps",
    ]
    assert "| polia_max_staleness_8 |" in done.stdout
    with tarfile.open(tmp_path / "results.tar.gz") as archive:
        assert {"./summary.txt", "./default.json", "./checks.log"} <= set(archive.getnames())
    for name, families in (
        ("losses", {"Policy loss", "Reverse KL", "object_advantages"}),
        ("steps", {"grpo", "distill"}),
    ):
        groups = " ".join(row["group"] for row in json.loads((tmp_path / f"{name}.json").read_text())["benchmarks"])
        assert all(family in groups for family in families)
