"""The flags that name a model and its rows. The readers are imported only to read, so that `--help` is quick."""

from dataclasses import dataclass, field, fields
from functools import reduce
from operator import add
from typing import TYPE_CHECKING

from ..errors import PoliaError
from ..settings import option

if TYPE_CHECKING:
    from .sources import Rows

DATA_HELP = "Rows as .jsonl, .json, .csv, .tsv or .parquet; a COCO file, VOC folder or YOLO file; or hub ids."
ROOT_HELP = "Where image paths start: one folder, or one per data file."


@dataclass(kw_only=True)
class ReadingOptions:
    """Model and data"""

    columns: list[str] | None = option(None, "The data's own names for fields, as in question=query images=frames.")
    questions: list[str] | None = option(None, "Made from a detection set: count, which, exists (all three), locate.")
    box_format: str | None = option(None, "How the data's boxes are written: xyxy (the default), xywh, cxcywh or yxyx.")
    box_scale: str | None = option(None, "What they count in: pixels (the default), or up to 1, 100 or 1000 per side.")

    def load(self, *lists: tuple[list[str] | None, list[str] | None]) -> list[list["Rows"]]:
        """The rows of each source, for each list of sources with its image roots. Each option must apply to one."""
        from .sources import open_source, refuse_unused

        options, loaded = {x.name: getattr(self, x.name) for x in fields(ReadingOptions)}, []
        for (sources, roots), name in zip(lists, ("image_root", "eval_image_root"), strict=False):
            if roots and not sources:
                raise PoliaError(f"{name} has no effect without {name.replace('image_root', 'data')}")
            if roots and sources and len(roots) not in (1, len(sources)):
                raise PoliaError(f"{name} needs one folder, or one for each of the {len(sources)} data files")
            homes = (roots[i % len(roots)] if roots else None for i in range(len(sources or ())))
            loaded.append([open_source(*pair, **options) for pair in zip(sources or (), homes, strict=True)])
        if every := [rows for own in loaded for rows in own]:
            refuse_unused(reduce(add, every), **options)
        elif unused := [name for name, value in options.items() if value]:
            raise PoliaError(f"{unused[0]} has no effect without data")
        return loaded


@dataclass
class Sources(ReadingOptions):
    """Model and data"""

    model: str = field(metadata={"help": "A hub id or a folder."})
    data: list[str] = field(metadata={"help": DATA_HELP})
    image_root: list[str] | None = option(None, ROOT_HELP)

    def rows(self) -> "Rows":
        return reduce(add, self.load((self.data, self.image_root))[0])


@dataclass
class Inputs(Sources):
    """Model and data"""

    eval_data: list[str] | None = option(None, "Held-out rows. Without them, see eval_share.")
    eval_image_root: list[str] | None = option(None, "Like image_root, for eval_data. By default its files' folders.")

    def train_and_eval_rows(self) -> tuple["Rows", "Rows | None"]:
        train, held_out = self.load((self.data, self.image_root), (self.eval_data, self.eval_image_root))
        return reduce(add, train), reduce(add, held_out) if held_out else None


@dataclass(kw_only=True)
class PreviewInputs(ReadingOptions):
    """Data"""

    data: list[str] = field(metadata={"help": DATA_HELP})
    image_root: list[str] | None = option(None, ROOT_HELP)
    output: str = option("preview.jpg", "The picture of examples to write.")
    augment: list[str] | None = option(None, "Draw the examples as these would vary them: colour, move, flip.")
