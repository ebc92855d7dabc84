# SmolLM2-135M-Instruct with LoRA learns to prefer helpful answers to synthetic support tickets.
recipe: dpo
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {r: 16, alpha: 32}}
data: {train: data/ticket_preferences.jsonl, max_length: 224, validation_limit: 16}
train: {steps: 10, batch_size: 8}
evaluate: {limit: 64, max_new_tokens: 48}
