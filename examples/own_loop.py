"""GRPO in a loop of your own. A small recurrent policy learns to count upwards: `python examples/own_loop.py`."""

import torch

from polia_kernels import PolicyObjective, group_normalize, linear_logprobs, linear_policy_loss

VOCAB, SIZE, GROUP, LENGTH = 12, 64, 16, 4
torch.manual_seed(0)
embedding, body = torch.nn.Embedding(VOCAB, SIZE), torch.nn.GRU(SIZE, SIZE, batch_first=True)
head = embedding.weight  # tied
torch.nn.init.normal_(head, std=0.3)
optimizer = torch.optim.Adam([head, *body.parameters()], lr=5e-3)
objective = PolicyObjective(clip_high=0.28, aggregation="token_mean", entropy_coef=0.02)
prompts = torch.arange(VOCAB).repeat_interleave(GROUP)

for step in range(61):
    with torch.no_grad():
        tokens = prompts[:, None]
        for _ in range(LENGTH):
            logits = body(embedding(tokens))[0][:, -1] @ head.T
            tokens = torch.cat([tokens, torch.multinomial(logits.softmax(-1), 1)], dim=1)
        inputs, sampled = tokens[:, :-1], tokens[:, 1:]  # the state at each input predicts the next token
        mask = torch.ones_like(sampled, dtype=torch.bool)
        old_logprobs = linear_logprobs(body(embedding(inputs))[0], head, sampled, mask)
    rewards = (sampled == (inputs + 1) % VOCAB).float().mean(dim=1)
    advantages = group_normalize(rewards, prompts)

    for _ in range(2):
        hidden = body(embedding(inputs))[0]
        output = linear_policy_loss(
            hidden, head, sampled, mask, advantages, old_logprobs=old_logprobs, objective=objective
        )
        optimizer.zero_grad()
        output.loss.backward()
        optimizer.step()
    if step % 20 == 0:
        print(f"step {step}: reward {rewards.mean():.2f}, entropy {output.metrics['entropy']:.2f}")
