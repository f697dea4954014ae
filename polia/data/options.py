"""The flags that name a model and its rows."""

from dataclasses import dataclass, field
from functools import partial, reduce
from operator import add

from ..errors import PoliaError
from ..settings import option
from .sources import Rows, load_rows


@dataclass(kw_only=True)
class BoxOptions:
    box_format: str | None = option(None, "How the data's boxes are written: xyxy (the default), xywh, cxcywh or yxyx.")
    box_scale: str | None = option(None, "What they count in: pixels (the default), or up to 1, 100 or 1000 per side.")


@dataclass
class Sources(BoxOptions):
    model: str = field(metadata={"help": "A hub id or a folder."})
    data: list[str] = field(metadata={"help": "Rows: .jsonl, .json, .csv, .tsv or .parquet files, or hub ids."})
    image_root: list[str] | None = option(None, "Where image paths start: one folder, or one per data file.")

    def rows(self) -> Rows:
        return reduce(add, load_each(self.data, self.image_root, "image_root", self))


@dataclass
class Inputs(Sources):
    eval_data: list[str] | None = option(None, "Held-out rows. Without them, see eval_share.")
    eval_image_root: list[str] | None = option(None, "Like image_root, for eval_data. By default its files' folders.")

    def eval_rows(self) -> Rows | None:
        if self.eval_data:
            return reduce(add, load_each(self.eval_data, self.eval_image_root, "eval_image_root", self))
        if self.eval_image_root:
            raise PoliaError("eval_image_root needs eval_data")
        return None


def load_each(sources: list[str], roots: list[str] | None, name: str, boxes: BoxOptions | None = None) -> list[Rows]:
    if roots and len(roots) not in (1, len(sources)):
        raise PoliaError(f"{name} needs one folder, or one for each of the {len(sources)} data files")
    boxes = boxes or BoxOptions()
    load = partial(load_rows, box_format=boxes.box_format, box_scale=boxes.box_scale)
    return [load(source, image_root=roots[i % len(roots)] if roots else None) for i, source in enumerate(sources)]
