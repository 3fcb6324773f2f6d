# grpo-train --config run.yaml --model FOLDER
data: data.jsonl
prompt-column: question
reward: [exact_match, length]
reward_weights: [1, 2e-1]
lora_r: 2
lora_target_modules: [q_proj, v_proj]
output_dir: 2024
use_cpu: yes
max_steps: 2e0
max_completion_length: 6
num_generations: 4
learning_rate: 1e-2
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr: 1e-7}
scale_rewards: false
min_p: None
save_strategy: no
protected_tokens: 1
max_prompt_length: 5
