# LoRA on a 12 GB card: polia train --recipe recipes/3b-lora-12gb.yaml --data rows.jsonl
# The plan chooses checkpointing, offloading and the micro-batch for the card; docs/memory.md has the figures.
model: Qwen/Qwen2.5-VL-3B-Instruct
output_dir: runs/3b-lora-12gb

group_size: 8
max_prompt_length: 1024
max_completion_length: 512
max_pixels: 200704
kl_coef: 0.05

lora_rank: 16
bf16_weights: true
learning_rate: 2e-5
