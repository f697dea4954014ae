# The V-Zero paper's run: torchrun --nproc-per-node 8 -m vzero train --recipe recipes/vzero-paper.yaml --data train.parquet --gradient_accumulation_steps 2
# The authors have released no data, so the rows are your own; docs/data.md gives the layout.
model: Qwen/Qwen3.5-4B
teacher: Qwen/Qwen3.5-27B
output_dir: runs/vzero-paper
thinking: false

# 32 prompts x 8 rollouts are sampled at once, and make two updates. 60 such batches are 120 optimiser steps.
group_size: 8
per_device_train_batch_size: 1
gradient_accumulation_steps: 16
updates_per_batch: 2
max_steps: 120

alpha: 1.0
aggregation: sequence_mean
negative: downsampled

max_prompt_length: 25000
max_completion_length: 2048
max_pixels: 12000000  # so that an image and its crop stay within that length
learning_rate: 1e-6
weight_decay: 0.01
max_grad_norm: 1.0
gradient_checkpointing: true
