"""Times the loading of detection sets of two sizes, in each format, and measures the memory that it takes."""

import tempfile
import time
import tracemalloc
from pathlib import Path

from polia import load_rows
from tests.data.labelled import random_scenes, write_sets

ANNOTATIONS, PER_IMAGE = (10_000, 100_000), 5


def measure(source):
    start = time.process_time()
    rows = load_rows(source)
    count, seconds = sum(1 for _ in rows), time.process_time() - start
    tracemalloc.start()
    load_rows(source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{count:,} rows, {seconds:.1f} s, {peak / 1e6:.0f} MB"


if __name__ == "__main__":
    for annotations in ANNOTATIONS:
        with tempfile.TemporaryDirectory() as folder:
            scenes = random_scenes(annotations // PER_IMAGE, most=2 * PER_IMAGE)
            for kind, source in write_sets(Path(folder), scenes).items():
                print(f"{annotations:,} annotations, {kind}: {measure(source)}", flush=True)
