# V-Zero on a 40 GB card: vzero train --recipe recipes/vzero-4b-40gb.yaml --data rows.jsonl
# The plan chooses checkpointing, offloading and the micro-batch for the card; docs/memory.md has the figures.
model: Qwen/Qwen3.5-4B
teacher: Qwen/Qwen3.5-27B
output_dir: runs/vzero-4b-40gb

group_size: 8
max_prompt_length: 2304
max_completion_length: 512
max_pixels: 1003520

lora_rank: 16
bf16_weights: true
teacher_bits: 4
learning_rate: 1e-5
