"""A small V-Zero trainer that records its steps, and the gradient that each step should have."""

import copy

import torch

from polia.segments import Segment
from tests import reference, tiny
from tests.trainers import Recorder, record_samples
from vzero import VZeroConfig, VZeroTrainer
from vzero.teacher import AFTER_CROP, BEFORE_CROP

ROWS = [
    {"image": tiny.noise(120 + i, 90), "question": f"Detail {i}?", "boxes": [[5 * i, 10, 30 + 9 * i, 40]]}
    for i in range(4)
]


def whole_prompt(processor, row, crop, thinking=False):
    """The teacher's prompt, written out and processed in one piece."""
    parts = [*[{"type": "image"}] * len(row.images), {"type": "text", "text": f"{row.question}\nLook.{BEFORE_CROP}"}]
    parts += [{"type": "image"}, {"type": "text", "text": AFTER_CROP}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True, enable_thinking=thinking
    )
    text = text.removesuffix("<think>\n")
    inputs = processor(text=[text], images=[[*row.images, crop]], return_tensors="pt")
    return Segment(
        inputs["input_ids"][0], {name: x for name, x in inputs.items() if name.startswith(("pixel", "image"))}
    )


def talkative(family, seed=0, padding=tiny.PADDING_ROWS, **shape):
    """The crop is made loud, and close to the completion. Otherwise a random model would barely notice it, and the
    gate would normalise rounding errors."""
    words = [BEFORE_CROP, AFTER_CROP, *["assistant\n", "<think>\n\n</think>\n\n"] * family.startswith("qwen")]
    model, processor = tiny.make_model(family, words=words, seed=seed, padding=padding, **shape)
    model.generation_config.eos_token_id = list(range(40))  # so that lengths differ
    if family.startswith("qwen"):
        for parameter in model.base_model.visual.merger.parameters():
            parameter.data *= 4
    return model, processor


def make_trainer(folder, family="qwen3_5", *, rows=ROWS, teacher="other", teacher_processor=None, **settings):
    model, processor = talkative(family, tied=settings.pop("tied", False))
    if teacher == "other":
        teacher, teacher_processor = talkative(settings.pop("teacher_family", family), seed=1, padding=2)
    defaults = {"output_dir": str(folder), "group_size": 4, "max_completion_length": 6, "max_grad_norm": 0}
    defaults |= {"learning_rate": 1e-3, "use_cpu": True, "bf16": False, "disable_tqdm": True, "rollout": "transformers"}
    config = VZeroConfig(**tiny.prompt_settings(family) | defaults | settings)
    recorder = Recorder()
    parts = {"teacher_processor": teacher_processor, "processing_class": processor, "callbacks": [recorder]}
    trainer = VZeroTrainer(model, config, rows, teacher=teacher, **parts)
    trainer.recorder, trainer.sampled = recorder, record_samples(trainer)
    return trainer


def expected_gradient(trainer, groups, crops, *, current, old):
    """The method, one rollout and one view at a time, through the models' own forwards."""
    args, teacher, usable = trainer.args, trainer.method.teacher.model, len(trainer.processing_class.tokenizer)
    student, sampler = copy.deepcopy(trainer.model), copy.deepcopy(trainer.model)
    student.load_state_dict(current), sampler.load_state_dict(old)
    excluded = [token for token in trainer.sampler.excluded_ids if token < usable]
    possible = [token for token in range(usable) if token not in excluded]

    def distribution(model, segment, ids, temperature=1.0):
        return (tiny.plain_logits(model, [segment], ids)[:, possible] / temperature).log_softmax(-1)

    losses = []
    for group, pair in zip(groups, crops, strict=True):
        prompt = group[0].prompt
        sampled = [one.completion.token_ids for one in group if not (args.mask_truncated and one.completion.truncated)]
        places = [(range(len(ids)), [possible.index(token) for token in ids]) for ids in sampled]
        prompts = [whole_prompt(trainer.method.teacher.encoder.processor, prompt.row, crop) for crop in pair]
        views = [[distribution(teacher, view, ids) for ids in sampled] for view in prompts]
        positive, negative = ([row[at].tolist() for row, at in zip(view, places, strict=True)] for view in views)
        options = (0 if args.gate == "off" else args.alpha), args.gamma, args.gate == "token"
        gates = reference.evidence_gate(positive, negative, [0] * len(sampled), *options)
        for ids, at, taught, gate in zip(sampled, places, views[0], gates, strict=True):
            now, then = (distribution(model, prompt.segment, ids, args.temperature) for model in (student, sampler))
            gate = torch.tensor(gate, device=now.device)
            if args.loss == "exact":
                losses.append(gate * (now.exp() * (now - taught)).sum(-1))
                continue
            advantage = -gate * (now[at].detach() - taught[at]).clamp(-10, 10)
            ratio = (now[at] - then[at].detach()).exp()
            loss = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            losses.append(torch.where(advantage < 0, torch.minimum(loss, -3 * advantage), loss))
    means = torch.cat(losses) if args.aggregation == "token_mean" else torch.stack([loss.mean() for loss in losses])
    means.mean().backward()
    return tiny.flat_gradient(student)
