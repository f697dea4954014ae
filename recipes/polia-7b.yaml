# The POLIA paper's 7B run: polia train --recipe recipes/polia-7b.yaml
# It expects the hub data set yfan1997/GRIT_data in GRIT_data/. That holds annotations only: put the images that they
# name, from COCO 2017 and Visual Genome, under the image roots below. docs/papers.md says what differs from the paper.
model: Qwen/Qwen2.5-VL-7B-Instruct
output_dir: runs/polia-7b
data: [GRIT_data/tallyqa_train_10.jsonl, GRIT_data/vsr_cot_train_10.jsonl]
image_root: [GRIT_data/tallyqa, GRIT_data/vsr]
eval_data: [GRIT_data/tallyqa_val.jsonl, GRIT_data/vsr_val.jsonl]
eval_image_root: [GRIT_data/tallyqa, GRIT_data/vsr]

# The paper spreads a group over devices (3 rollouts x 2 accumulation steps on each). Here a group stays whole.
group_size: 9
per_device_train_batch_size: 1
gradient_accumulation_steps: 1

learning_rate: 2e-6
max_completion_length: 1500
min_pixels: 3136
max_pixels: 200704
reward_weights: [1.5, 1.0]
omega: 1.0
unmatched_penalty: 0.0
kl_coef: 0.05
gradient_checkpointing: true

# The paper gives no length or schedule; these are GRIT's, whose data it uses.
num_train_epochs: 200
lr_scheduler_type: cosine
