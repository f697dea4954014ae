# All weights on one 80 GB card: polia train --recipe recipes/7b-full-80gb.yaml --data rows.jsonl
# The plan chooses checkpointing, offloading and the micro-batch for the card; docs/memory.md has the figures.
model: Qwen/Qwen2.5-VL-7B-Instruct
output_dir: runs/7b-full-80gb

group_size: 8
max_prompt_length: 1024
max_completion_length: 512
max_pixels: 200704
kl_coef: 0.05

bf16_weights: true
max_staleness: 8  # halves the decode steps; 0 is on-policy
