# All weights on a 24 GB card: polia train --recipe recipes/3b-full-24gb.yaml --data rows.jsonl
# The plan chooses checkpointing, offloading and the micro-batch for the card; docs/memory.md has the figures.
model: Qwen/Qwen2.5-VL-3B-Instruct
output_dir: runs/3b-full-24gb

group_size: 8
max_prompt_length: 1024
max_completion_length: 512
max_pixels: 200704
kl_coef: 0.05

bf16_weights: true
