# grpo-train --config examples/gsm8k.yaml
# GSM8K is by Cobbe et al. (arXiv:2110.14168), under the MIT licence. This is sized for one accelerator.
model: Qwen/Qwen2.5-0.5B-Instruct
data: openai/gsm8k
data_config: main
eval_split: test[:128]
prompt_column: question
chat: true
reward: [math_answer, length]
reward_weights: [1, 0.2]
eval_pass_threshold: 0.5
lora_r: 16
per_device_train_batch_size: 64
per_device_eval_batch_size: 64
max_completion_length: 384
dynamic_sampling_tries: 2
learning_rate: 1e-5
max_steps: 300
output_dir: runs/gsm8k
