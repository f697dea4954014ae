"""How the start-up check grows with the data, by counting and not by timing."""

import io
import json
import random
import subprocess
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from tqdm import tqdm

from polia import Row, load_rows
from polia.data import screening
from polia.data.fingerprint import row_fingerprint
from polia.data.screening import screen
from polia.data.split import hold_out
from tests import ROOT, tiny


class Generated:
    """Makes each row when it is read, as a memory-mapped table does, with an image of 30 kB."""

    def __init__(self, count):
        self.count, self.reads = count, []
        tiny.noise(100, 100).save(file := io.BytesIO(), "bmp")
        self.image = file.getvalue()

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads.append(index)
        return {"question": str(index), "image": self.image[:-2] + (index // 3).to_bytes(2)}


def split(source):
    return hold_out(screen(load_rows(source), lambda *_: None, skip_bad=False, progress=True).fingerprints, 0.05)


def test_each_row_is_read_once_under_the_bar_and_its_image_is_let_go(monkeypatch):
    monkeypatch.setattr(screening, "tqdm", lambda *args, delay, **options: shown(*args, **options))
    shown = partial(tqdm, file=(bar := io.StringIO()), mininterval=0, miniters=100)
    peaks = []
    for count in (150, 1500):
        source = Generated(count)
        tracemalloc.start()
        split(source)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert sorted(source.reads) == list(range(count))
    assert "700/1500" in bar.getvalue()
    assert peaks[1] - peaks[0] < 1350 * len(source.image) / 10


def test_a_parquet_file_of_one_row_group_is_never_in_memory_whole(tmp_path):
    rng, path = random.Random(0), tmp_path / "rows.parquet"
    pd.DataFrame({"question": "?", "image": [rng.randbytes(2000) for _ in range(30_000)]}).to_parquet(path)
    # Arrow's peak cannot be reset, so it takes a new process.
    script = "import polia, pyarrow, sys; print([len(polia.load_rows(sys.argv[1])), "
    script += "pyarrow.default_memory_pool().max_memory()])"
    environment = {"PYTHONPATH": str(ROOT), "HOME": str(tmp_path)}
    rows, peak = json.loads(subprocess.check_output([sys.executable, "-c", script, path], env=environment))
    assert rows == 30_000
    assert peak < path.stat().st_size / 4


@pytest.mark.parametrize(
    ("family", "settings", "most_runs"),
    [
        ("qwen2_5_vl", {"max_pixels": 60_000}, 2),
        ("qwen3_vl", {"min_pixels": 20_000, "max_pixels": 60_000}, 2),
        ("idefics3", {"max_pixels": 128 * 128}, 8),  # with no image, and 4 x 1 to 4 x 4 tiles either way round
        ("idefics3", {"max_pixels": 32 * 32}, 2),
    ],
)
def test_lengths_are_exact_without_running_the_processor_on_each_size(monkeypatch, family, settings, most_runs):
    encoder, rng = tiny.make_encoder(*tiny.make_model(family), **settings), random.Random(0)
    sizes = [(rng.randint(1, 500), rng.randint(1, 500)) for _ in range(60)]
    sizes += [(1, 1), (2048, 9), (3, 900), (200, 100), (200, 101), (100, 201), (64, 64)]
    real = [len(encoder.encode(Row("?", (tiny.noise(*size),))).segment.token_ids) for size in sizes]
    runs, process = [], encoder._process
    monkeypatch.setattr(encoder, "_process", lambda *args: runs.append(args) or process(*args))
    assert [encoder.length(Row("?", (Path("unopened.png"),)), [size]) for size in sizes] == real
    assert len(runs) <= most_runs


def test_a_file_that_many_rows_share_is_hashed_once_and_a_read_error_is_the_rows_fault(tmp_path, monkeypatch):
    reads, read_bytes = [], Path.read_bytes

    def counted(path):
        reads.append(path.name)
        if path.name == "lost.png":
            raise OSError("Stale file handle")
        return read_bytes(path)

    for name in ("shared.png", "lost.png"):
        tiny.noise(9, 9).save(tmp_path / name)
    rows = load_rows([{"question": "?", "image": tmp_path / name} for name in ["shared.png"] * 200 + ["lost.png"]])
    monkeypatch.setattr(Path, "read_bytes", counted)
    screened = screen(rows, lambda *_: None, skip_bad=True, progress=False)
    assert sorted(reads) == ["lost.png", "shared.png"]
    assert screened.faults == [
        f"the data set, row 201: image {tmp_path / 'lost.png'} cannot be read: Stale file handle"
    ]
    assert screened.fingerprints == [row_fingerprint(rows[0])] * 200 + [None]
