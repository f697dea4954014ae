"""Each objective gives the loss and gradients of the installed TRL and Liger."""

from dataclasses import replace

import pytest
import torch

from polia_kernels import PolicyObjective, linear_policy_loss
from tests import reference
from tests.kernels.cases import assert_agree, from_hidden, make_case, run_loss

LENGTHS, LONGEST, PROMPT = (7, 3, 6, 5), 10, 3
TOKEN_MEAN = PolicyObjective(aggregation="token_mean")
# Their settings, and ours. TRL and Liger call CISPO's upper bound itself epsilon_high.
SHARED = {
    "grpo": ({"loss_type": "grpo", "beta": 0.1}, PolicyObjective(kl_coef=0.1)),
    "grpo_unbiased_kl": (
        {"loss_type": "grpo", "beta": 0.1, "use_bias_correction_kl": True},
        PolicyObjective(kl_coef=0.1, kl_times_ratio=True),
    ),
    "dapo": ({"loss_type": "dapo", "epsilon_high": 0.28}, replace(TOKEN_MEAN, clip_high=0.28)),
    "dr_grpo": ({"loss_type": "dr_grpo"}, PolicyObjective(aggregation="constant")),
    "gspo": (
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon_high": 0.02, "beta": 0.1},
        PolicyObjective(clip_high=0.02, kl_coef=0.1, ratio_level="sequence"),
    ),
    "cispo": (
        {"loss_type": "cispo", "epsilon_high": 1.25},
        replace(TOKEN_MEAN, clip_low=1.0, clip_high=0.25, clipping="weight"),
    ),
    "dual_clip": ({"loss_type": "dapo", "delta": 1.25}, replace(TOKEN_MEAN, dual_clip=1.25)),
}
DEFAULTS = {"beta": 0.0, "use_bias_correction_kl": False, "max_completion_length": LONGEST}


def case_for(objective, **options):
    denominator = len(LENGTHS) * LONGEST if objective.aggregation == "constant" else None
    advantages = torch.tensor([1.0, -0.7, -1.2, 0.4])
    fixed = {"lengths": LENGTHS, "advantages": advantages, "spans": None, "denominator": denominator}
    return make_case("cpu", objective=objective, **fixed, **options)


@pytest.mark.parametrize("name", SHARED)
def test_liger(name):
    chunked_loss = pytest.importorskip("liger_kernel.chunked_loss")
    settings, objective = SHARED[name]
    weights = 2 * torch.rand(4, 1 if name == "gspo" else 7)
    case = case_for(objective, bias=torch.randn(157), temperature=0.8, importance_weights=weights.squeeze(1))
    loss = chunked_loss.LigerFusedLinearGRPOLoss(**DEFAULTS | settings, temperature=0.8, compiled=False)

    def theirs(leaves, _):
        tokens = case["token_ids"], case["mask"].float(), case["advantages"]
        logprobs = case["ref_logprobs"], case["old_logprobs"]
        value, _ = loss(leaves["hidden"], leaves["weight"], *tokens, leaves["bias"], *logprobs, vllm_is_ratio=weights)
        return value, torch.zeros(()), {}

    expected, actual = run_loss(theirs, case, None, 1.0), from_hidden(case)
    del expected["logprobs"]
    assert_agree({name: actual[name] for name in expected}, expected)


TRL_ONLY = {
    "entropy_bonus": ({"loss_type": "dapo", "entropy_coef": 0.2}, replace(TOKEN_MEAN, entropy_coef=0.2)),
    "softcap": ({"loss_type": "dapo"}, TOKEN_MEAN),
    "sampler": (
        {"loss_type": "dapo", "beta": 0.1, "vllm_importance_sampling_mode": "token_truncate"}
        | {"vllm_importance_sampling_clip_max": 1.2},
        replace(TOKEN_MEAN, kl_coef=0.1, importance_cap=1.2),
    ),
}


@pytest.mark.parametrize("name", SHARED | TRL_ONLY)
def test_trl(name, tmp_path):
    """Through a real GRPOTrainer, on a language model with tied embeddings."""
    trl = pytest.importorskip("trl")
    from datasets import Dataset
    from transformers import Gemma2Config, Gemma2ForCausalLM

    from tests.tiny import make_tokenizer

    settings, objective = (SHARED | TRL_ONLY)[name]
    tokenizer, softcap = make_tokenizer([]), 1.5 if name == "softcap" else None
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 4, "num_hidden_layers": 1}
    config = Gemma2Config(vocab_size=len(tokenizer), final_logit_softcapping=softcap, initializer_range=0.3, **sizes)
    Gemma2ForCausalLM(config).save_pretrained(tmp_path)
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "temperature": 0.8}
    trainer = trl.GRPOTrainer(
        str(tmp_path),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=trl.GRPOConfig(str(tmp_path), **plain, **DEFAULTS | settings),
        train_dataset=Dataset.from_dict({"prompt": ["a"] * 8}),
        processing_class=tokenizer,
    )
    # Set by the training loop, and by an engine whose log-probs this test supplies itself.
    trainer.current_gradient_accumulation_steps, trainer.use_vllm = 1, name == "sampler"
    model, case = trainer.model.train(), case_for(objective)
    prompt_ids, mask = torch.randint(5, 100, (4, PROMPT)), case["mask"]
    hidden = model.model(torch.cat([prompt_ids, case["token_ids"]], dim=1)).last_hidden_state[:, PROMPT - 1 : -1]
    case |= {"hidden": hidden, "weight": model.lm_head.weight, "temperature": 0.8, "softcap": softcap}
    logprobs = linear_policy_loss(**case).logprobs
    case |= {key: logprobs + 0.3 * torch.randn_like(logprobs) for key in ("old_logprobs", "ref_logprobs")}
    sampler_logprobs = logprobs + 0.3 * torch.randn_like(logprobs) if name == "sampler" else None

    ours = linear_policy_loss(**case, sampler_logprobs=sampler_logprobs).loss
    inputs = {"prompt_ids": prompt_ids, "prompt_mask": torch.ones_like(prompt_ids), "advantages": case["advantages"]}
    inputs |= {"completion_ids": case["token_ids"], "completion_mask": mask.long(), "num_items_in_batch": mask.sum()}
    inputs |= {"old_per_token_logps": case["old_logprobs"], "ref_per_token_logps": case["ref_logprobs"]}
    theirs = trainer.compute_loss(model, inputs | {"sampling_per_token_logps": sampler_logprobs})

    assert reference.relative_error(ours, theirs) < 1e-5
    gradients = (torch.autograd.grad(loss, list(model.parameters())) for loss in (ours, theirs))
    for actual, expected in zip(*gradients, strict=True):
        assert reference.relative_error(actual, expected) < 1e-5
