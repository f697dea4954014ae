"""The memory plan: against measurement, and on the commands that the docs give."""

import re
import shlex

import pytest
import torch

import polia.cli
import vzero.cli
from bench import shapes
from polia.planning.shapes import Shape, UnplannableError
from polia.training import fitting
from tests import ROOT, tiny
from tests.planning.measuring import MODES, measured_and_planned
from tests.published import SIZES, published_config
from tests.test_docs import PAGES
from tests.trainers import logged, make_trainer

QWEN_3B = "--model Qwen/Qwen2.5-VL-3B-Instruct"
PROGRAMS = {"polia": polia.cli.main, "vzero": vzero.cli.main}


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    for name in SIZES:
        published_config(name).save_pretrained(folder / name)
    for name in ("runs/warm", "runs/cards-warm"):
        published_config("HuggingFaceTB/SmolVLM-256M-Instruct").save_pretrained(folder / name)
    (folder / "recipes").symlink_to(ROOT / "recipes")
    return folder


@pytest.fixture
def plan(configs, monkeypatch, capsys):
    """A hub id is first looked for as a folder, and these hold a config and nothing else."""
    monkeypatch.chdir(configs)

    def run(flags, program="polia"):
        assert PROGRAMS[program](["plan", *shlex.split(flags)]) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return run


def training_commands():
    """Each with the card that its comment or its recipe names. Otherwise the docs mean 80 GB."""
    texts = [block for page in PAGES for block in re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.M | re.S)]
    texts += [recipe.read_text().splitlines()[0] for recipe in sorted((ROOT / "recipes").iterdir())]
    for line in (line for text in texts for line in text.replace("\\\n", "").splitlines()):
        if command := re.search(r"(polia|vzero) (train|warmup) ([^#]*)", line):
            processes = re.search(r"(?:nproc-per-node|num_processes) (\d+)", line)
            card = re.search(r"(\d+) ?GB", line, re.I)
            flags = f"{'warmup ' * (command[2] == 'warmup')}{command[3]}"
            yield (
                command[1],
                f"{flags} --processes {processes[1] if processes else 1} --gpu_memory {card[1] if card else 80}",
            )


@pytest.mark.parametrize(("program", "flags"), dict.fromkeys(training_commands()))
@pytest.mark.parametrize("vllm", [False, True], ids=["", "vLLM installed"])
def test_every_training_command_in_the_docs_fits_its_card(program, flags, vllm, plan, monkeypatch):
    monkeypatch.setattr("polia.rollout.sampler.find_spec", lambda _: vllm or None)
    spare = re.search(r"It fits in [\d.]+ GB, with (\d+)% to spare", printed := plan(flags, program))
    assert spare and int(spare[1]) >= 10, printed


@pytest.mark.parametrize(
    ("name", "weights"),
    [("Qwen/Qwen2.5-VL-3B-Instruct", 3_754_622_976), ("HuggingFaceTB/SmolVLM-256M-Instruct", 256_484_928)],
)
def test_the_configs_have_the_released_models_sizes(name, weights):
    assert Shape.of(published_config(name)).sizes.total() == weights


def test_it_chooses_only_what_is_unset_and_never_the_precision(plan):
    assert "--gradient_checkpointing" not in plan(f"{QWEN_3B} --gpu_memory 200")
    chosen = plan(f"{QWEN_3B} --gpu_memory 48")
    assert "--gradient_checkpointing --offload_optimizer" in chosen and "It fits in 48.0 GB" in chosen
    assert "--shard" in plan(f"{QWEN_3B} --gpu_memory 40 --processes 8")
    fixed = plan(
        f"{QWEN_3B} --gpu_memory 48 --gradient_checkpointing false --offload_optimizer false --micro_batch_tokens 9000"
    )
    assert re.search(r"Settings: --micro_batch_tokens 9000 (--offload_aux_model )?--rollout", fixed)
    assert "It does not fit in 48.0 GB" in fixed


@pytest.mark.parametrize(
    ("program", "flags", "cure"),
    [
        ("polia", f"{QWEN_3B} --gpu_memory 24", "--bf16_weights"),
        ("polia", "--model Qwen/Qwen2.5-VL-7B-Instruct --gpu_memory 16", "--load_in_4bit --lora_rank 16"),
        (
            "vzero",
            "--model Qwen/Qwen3.5-4B --teacher Qwen/Qwen3.5-27B --gpu_memory 48",
            "--teacher_bits 4",
        ),
    ],
)
def test_a_job_that_does_not_fit_gets_the_least_change_that_does(program, flags, cure, plan):
    assert f"It fits with {cure}, in" in plan(flags, program)
    assert "It fits in" in plan(f"{flags} {cure}", program)


def test_vllm_gets_what_it_needs_and_gives_way_where_its_weights_do_not_fit(plan, monkeypatch):
    monkeypatch.setattr("polia.rollout.sampler.find_spec", lambda _: True)
    lora = f"{QWEN_3B} --lora_rank 16 --bf16_weights --max_prompt_length 1024"
    assert re.search(r"vLLM takes 1[0-2]\.\d GB for 64 sequences at once, and stays awake", plan(lora))
    assert "--rollout vllm" in plan(f"{lora} --gpu_memory 24")
    assert "--rollout transformers" in plan(f"{lora} --gpu_memory 12")


@pytest.mark.parametrize(
    ("model", "mode", "checkpointing"),
    [(shapes.QWEN2_5_3B, "full", False), (shapes.QWEN2_5_3B, "4-bit", True), (shapes.QWEN3_5_4B, "lora", True)],
)
def test_it_is_within_a_tenth_of_the_measured_peak(tmp_path, model, mode, checkpointing):
    """`python -m bench.memory_plan` has every case."""
    shape = shapes.Shape(model, narrower=8, shallower=12)
    processor = shapes.make_processor(shape)
    for part in (shapes.make_model(shape, processor, torch.device("cpu")), processor):
        part.save_pretrained(tmp_path / "model")
    settings = {"max_completion_length": 48, "instruction": "", "gradient_checkpointing": checkpointing} | MODES[mode]
    row = {"image": tiny.noise(336, 336), "question": "What?"}
    measured, planned = measured_and_planned(tmp_path / "model", row, tmp_path / "run", max_pixels=336**2, **settings)
    assert max(planned.values()) == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rollout vllm --vllm_memory 0.01", "vLLM's weights alone take 7.6"),
        ("--rollout transformers --vllm_memory 0.3", "vllm_memory has no effect without vLLM"),
        ("--lora_rank 8 --lora_targets nope", "nope is not a layer"),
        ("--shard", "shard needs several processes"),
        ("--bf16 --fp16", "fp16 and bf16"),
        ("--eval_strategy bogus", "bogus"),
        ("--gpu_memory 0", "gpu_memory must be above 0"),
        ("--bf16_weights --optim adamw_torch_fused", "without stochastic rounding"),
        ('--gradient_checkpointing_kwargs {"use_reentrant":true}', "has no effect without gradient_checkpointing"),
    ],
)
def test_what_training_would_refuse_is_refused(flags, message, plan, capsys):
    assert polia.cli.main(["plan", *f"{QWEN_3B} {flags}".split()]) == 2
    assert message in capsys.readouterr().err


def test_a_layout_that_is_not_known_gets_a_clear_error():
    with pytest.raises(UnplannableError, match="the memory of llama4 cannot be planned"):
        Shape.of(tiny.hf.AutoConfig.for_model("llama4"))


@pytest.mark.gpu
def test_on_a_gpu_training_follows_the_plan(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(fitting.search, "RUNTIME_BYTES", 0)
    with caplog.at_level("INFO", "polia"):
        trainer = make_trainer(tmp_path, use_cpu=False, gpu_memory=1e-5, max_steps=1)
    assert "Peak memory on each GPU" in caplog.text and "It does not fit" in caplog.text
    trainer.train()
    assert trainer.args.micro_batch_tokens == trainer.job.micro_batch_tokens < 1000
    assert logged(tmp_path)[0]["grad_norm"] > 0
