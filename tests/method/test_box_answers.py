"""An answer that is a box is scored by its IoU, in the model's own coordinates."""

import pytest

from polia import EvalConfig, PoliaConfig, PoliaTrainer, answer_reward, evaluate, load_rows
from polia.method.warmup import demonstration
from tests import tiny
from tests.trainers import logged

ROW = {"image": tiny.noise(200, 100), "question": "Where is the cup?", "answer": [20, 10, 120, 60]}


@pytest.mark.parametrize(
    ("answer", "iou"),
    [
        ("[100, 100, 600, 600]", 1),
        ("100, 100, 600, 400", 0.6),
        ('{"bbox_2d": [100, 100, 200, 600]}', 0.2),
        ("[100, 100, 600, 600] or [0, 0, 9, 9]", 0),
        ("on the left", 0),
    ],
)
def test_training_and_evaluation_score_it_by_iou(tmp_path, answer, iou):
    model, processor = tiny.make_model("qwen3_vl", words=[said := f"<answer>{answer}</answer>"])
    model.get_input_embeddings().weight.data[:, 0] = 60
    model.lm_head.weight.data[processor.tokenizer.convert_tokens_to_ids(said), 0] = 9
    settings = {"max_completion_length": 1, "rollout": "transformers", "max_pixels": 4096}
    PoliaTrainer(model, PoliaConfig(str(tmp_path / "run"), **settings), [ROW], processing_class=processor).train()
    step, results = (
        logged(tmp_path / "run")[0],
        evaluate(tmp_path / "run", [ROW], EvalConfig(str(tmp_path / "e"), **settings)),
    )
    assert step["reward/answer"] == pytest.approx(iou)
    assert step["accuracy"] == results["accuracy"]["mean"] == (iou > 0.5)


def test_a_warm_start_teaches_it_in_the_models_frame_and_the_reward_by_itself_reads_pixels():
    (row,) = load_rows([ROW])
    prompt = tiny.make_encoder(*tiny.make_model("qwen3_vl")).encode(row)
    assert demonstration(prompt).endswith("<answer>[100, 100, 600, 600]</answer>")
    assert answer_reward(["<answer>[20, 10, 120, 35]</answer>"], [row]) == pytest.approx([0.5])
