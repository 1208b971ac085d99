output: human_feedback/run
deepspeed: zero3
cache_dir: cache
model:
  name: model
  precision: fp32
  layout: auto
  activation_checkpointing: true
  compile: false
  trust_remote_code: false
  router_loss: null
  lora: null
data:
  train:
  - path: prompts.jsonl
    split: null
    subset: null
    weight: 1.0
    columns: null
  eval: null
  eval_split: null
  max_length: 2048
  shuffle: true
  columns:
    prompt: null
    system: null
    input: null
    history: null
    chosen: null
    rejected: null
    ranked: null
    responses: null
    scores: null
    response: null
    label: null
    tools: null
    template_args: null
  wrap_text: auto
  chat_template: null
  template_args: {}
  skip_broken_rows: false
  workers: null
loss:
  type: dpo
  beta: 0.1
  nll_weight: 0.0
  ld_alpha: 1.0
  length_normalize: false
  label_smoothing: 0.0
reference:
  model: null
  mode: auto
  sync_every: null
  sync_alpha: 0.6
  deepspeed: reference
optim:
  lr: 0.01
  schedule: cosine
  warmup: 0.1
  weight_decay: 0.0
  clip: 1.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
train:
  batch_size: 4
  epochs: 1.0
  max_steps: 4
  seed: 0
  token_budget: null
  eval_every: null
  timeout: 1800.0
checkpoint:
  every: 500
  minutes: 30.0
  keep: 2
  best: null
monitor:
  samples: 0
  max_new_tokens: 128
online:
  reward:
  - function: null
    model: null
    label: null
    judge: null
    criteria: Which answer is more helpful, correct and clear?
    url: null
    key_env: OPENAI_API_KEY
    timeout: 60.0
    retries: 5
    concurrency: 8
    math: false
    column: null
    human: true
    weight: 1.0
  samples: 2
  max_new_tokens: 6
  temperature: 1.0
  updates: null
  rounds: 2
  reset_reference: false
  replay: 0.0
  tries: 10
  gather: auto
  parallel: null
