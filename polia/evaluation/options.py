"""What `polia eval` and `polia ask` are given, besides their decoding options."""

from dataclasses import dataclass, field

from ..data.options import DATA_HELP, ROOT_HELP, ReadingOptions
from ..scoring.judge_options import JudgeOptions
from ..settings import option


@dataclass(kw_only=True)
class EvalInputs(JudgeOptions, ReadingOptions):
    """Model and data"""

    model: str = field(metadata={"help": "A hub id or a folder."})
    data: list[str] | None = option(None, f"{DATA_HELP} Each is scored by itself.")
    image_root: list[str] | None = option(None, ROOT_HELP)
    benchmark: list[str] | None = option(None, "Names, such as mmstar or vstar. NAME=FOLDER reads a local copy.")
    coco_images: str | None = option(None, "For vsr: a folder with COCO 2017's train2017 and val2017, or their images.")


@dataclass(kw_only=True)
class AskInputs:
    """Model and question"""

    model: str = field(metadata={"help": "A hub id or a folder."})
    image: list[str] = field(metadata={"help": "Images, or folders of them. Each is asked about by itself."})
    question: str = field(metadata={"help": "The model's saved instruction is added to it."})
    draw: str | None = option(None, "Save the image with its boxes to this file; for several images, to this folder.")
    json: bool = option(False, "Print one JSON object for each image.")
