"""Time and memory of the start-up check, by the number of rows: `python -m bench.data_check`. Linux only.

Each case builds a trainer in a fresh process, so it runs all that comes before the first step.
"""

import argparse
import csv
import io
import json
import multiprocessing
import os
import random
import re
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from itertools import pairwise, product
from pathlib import Path

import pyarrow as pa
from PIL import Image
from pyarrow import parquet

FORMATS = ("jsonl", "csv", "parquet")
TRAINERS = ("polia", "vzero")


def make_records(folder, count):
    """Every row has its own question, box and JPEG file, with sides from 32 to 256 pixels."""
    rng, photo = random.Random(0), Image.open(Path(__file__).parents[1] / "examples" / "photos" / "astronaut.jpg")
    for index in range(count):
        width, height, left, top = (rng.randint(32, 256) for _ in range(4))
        name = f"images/{index // 1000}/{index}.jpg"
        if not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            photo.crop((left, top, left + width, top + height)).save(folder / name)
        box = [rng.randint(0, 8), rng.randint(0, 8), rng.randint(16, width), rng.randint(16, height)]
        yield {"image": name, "question": f"What is next to object {index}?", "answer": "a flag", "boxes": [box]}


def write_data(path, count):
    records = make_records(path.parent, count)
    if path.suffix == ".parquet":
        embedded = (one | {"image": {"bytes": (path.parent / one["image"]).read_bytes()}} for one in records)
        parquet.write_table(pa.Table.from_pylist(list(embedded)), path)  # as one row group, like pandas
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["image", "question", "answer", "boxes"])
            writer.writeheader()
            writer.writerows(records)
        else:
            file.writelines(json.dumps(record) + "\n" for record in records)


class Watch(io.TextIOBase):
    """Stands in for stderr to note when anything is shown, and samples the memory in use."""

    def __init__(self):
        self.shown = [time.perf_counter()]
        self.start = self.peak = self.in_use()
        threading.Thread(target=self._sample, daemon=True).start()

    def write(self, text):
        self.shown.append(time.perf_counter())
        return len(text)

    @staticmethod
    def in_use():
        """Without mapped files, whose pages the system takes back at will."""
        return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    def _sample(self):
        while True:
            self.peak = max(self.peak, self.in_use())
            time.sleep(0.05)


def measure(path, trainer):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HF_DATASETS_CACHE"] = scratch  # so that every case converts its Parquet file
        from polia import PoliaConfig, PoliaTrainer
        from tests import tiny
        from vzero import VZeroConfig, VZeroTrainer

        model, processor = tiny.make_model("qwen2_5_vl")
        settings = {"output_dir": f"{scratch}/run", "use_cpu": True, "disable_tqdm": False}
        cpu = time.process_time()
        with redirect_stderr(Watch()) as watch:
            if trainer == "polia":
                built = PoliaTrainer(model, PoliaConfig(**settings), path, processing_class=processor)
            else:
                built = VZeroTrainer(model, VZeroConfig(**settings), path, teacher="self", processing_class=processor)
            built.identity()
        moments = [*watch.shown, time.perf_counter()]
        return (
            f"{moments[-1] - moments[0]:.1f} | {time.process_time() - cpu:.1f} | "
            f"{(watch.peak - watch.start) / 1e6:.0f} | {max(b - a for a, b in pairwise(moments)):.1f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[23_000, 230_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=TRAINERS)
    parser.add_argument("--folder", type=Path, help="Keeps the generated data here, for the next run.")
    options = parser.parse_args()
    print("| Trainer | File | Rows | Wall, s | CPU, s | Added memory, MB | Longest silence, s |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for trainer, suffix, count in product(options.trainers, options.formats, options.rows):
            path = (options.folder or Path(scratch)) / f"{count}.{suffix}"
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write_data(path, count)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                figures = pool.submit(measure, path, trainer).result()
            print(f"| {trainer} | {suffix}, {path.stat().st_size / 1e6:.0f} MB | {count:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
