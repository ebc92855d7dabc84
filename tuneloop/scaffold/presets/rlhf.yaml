# A chain, on synthetic support tickets: sft teaches the task, reward learns which of two answers is preferred, and
# ppo trains sft's champion to please reward's. `tuneloop run` takes them in that order.
pipelines:
  sft:
    recipe: sft
    model: {name: HuggingFaceTB/SmolLM2-135M, lora: {r: 16, alpha: 32}}
    data: {train: data/ticket_preferences.jsonl, template: plain, max_length: 224, validation_limit: 16}
    train: {steps: 10, learning_rate: 3e-4}
    evaluate: {limit: 64, max_new_tokens: 32}
  reward:
    recipe: reward
    model: {name: "models:/sft@champion", lora: {r: 16, alpha: 32}}
    data: {train: data/ticket_preferences.jsonl, max_length: 224, validation_limit: 16}
    train: {steps: 8}
    evaluate: {limit: 64}
  ppo:
    recipe: ppo
    model: {name: "models:/sft@champion", lora: {r: 16, alpha: 32}}
    data: {train: data/ticket_preferences.jsonl, max_length: 224, validation_limit: 16}
    reward: {model: "models:/reward@champion"}
    ppo: {response_length: 24, minibatch_size: 8, passes: 1}
    train: {steps: 8, batch_size: 16, validation_steps: 4}
    evaluate: {limit: 64}
