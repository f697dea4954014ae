import json

from tests import tiny

SAID = "[0, 0, 500, 500]<answer>B</answer>"


def save_parrot(folder):
    """A real model whose first token is SAID, whatever it sees."""
    model, processor = tiny.make_model("qwen3_vl", words=[SAID])
    model.get_input_embeddings().weight.data[:, 0] = 60
    model.lm_head.weight.data[processor.tokenizer.convert_tokens_to_ids(SAID), 0] = 9
    for part in (model, processor):
        part.save_pretrained(folder)
    return folder


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_rows(path, rows):
    """Each row gets an image of its own, unless it names one."""
    path.parent.mkdir(exist_ok=True)
    rows = [{"image": f"{index}.png", "question": "What?"} | row for index, row in enumerate(rows)]
    for index in range(len(rows)):
        tiny.noise(100, 60 + index).save(path.parent / f"{index}.png")
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
