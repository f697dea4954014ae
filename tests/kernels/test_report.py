import json

import pytest

from bench import report

PAGE = """Before.
![Loss](loss.png)
<!-- cpu | Loss | time -->
stale
<!-- end -->
<!-- cuda | Loss | time -->
from another day
<!-- end -->
"""


def write_run(path, times):
    entries = [
        {"group": "Loss: small", "extra_info": {"row": row}, "stats": {"median": median}}
        for row, median in times.items()
    ]
    path.write_text(
        json.dumps({"benchmarks": entries, "device": "cpu", "hardware": "Z80", "versions": {}, "not_run": []})
    )
    return path


def test_a_page_gets_the_latest_runs_ratios_and_keeps_the_rest(tmp_path):
    pytest.importorskip("matplotlib")
    earlier = write_run(tmp_path / "earlier.json", {"polia": 9.0, "gone": 9.0})
    later = write_run(tmp_path / "later.json", {"GEMM floor": 0.4, "polia": 0.5, "TRL": 1.25})
    page = tmp_path / "page.md"
    page.write_text(PAGE)
    report.refresh(page, report.load([earlier, later])[0])
    table = "| Z80 | small |\n| --- | --- |\n"
    table += "| GEMM floor | 400 ms (0.80x) |\n| polia | 500 ms |\n| TRL | 1.25 s (2.50x) |"
    assert page.read_text() == PAGE.replace("stale", f"\n{table}\n")
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
