stages:
  sample-data:
    desc: Seeded, synthetic rows. Edits to them are kept; delete a file to have it made again.
    cmd: tuneloop sample data
    outs:
      - data/tickets.jsonl:
          persist: true
      - data/ticket_entities.jsonl:
          persist: true
      - data/ticket_replies.jsonl:
          persist: true
      - data/ticket_preferences.jsonl:
          persist: true
      - data/review_openings.jsonl:
          persist: true
      - data/ticket_texts.jsonl:
          persist: true
  tuneloop-check:
    cmd: tuneloop sync --check
    deps:
      - .tuneloop/linked
      - .tuneloop/code
    params:
      - pipelines
    outs:
      - artifacts/tuneloop.json:
          cache: false
  summarize-prepare:
    cmd: tuneloop stage prepare summarize
    deps:
      - artifacts/tuneloop.json
      - ${pipelines.summarize.data.train}
    params:
      - pipelines.summarize.recipe
      - pipelines.summarize.model
      - pipelines.summarize.data
    outs:
      - artifacts/summarize/data
      - artifacts/summarize/manifests/prepare.json
  summarize-train:
    cmd: tuneloop stage train summarize
    deps:
      - artifacts/tuneloop.json
      - artifacts/summarize/data/train.arrow
      - artifacts/summarize/data/validation.arrow
      - artifacts/summarize/data/tuneloop.json
      - artifacts/summarize/data/trained_on.keys
    params:
      - pipelines.summarize.model
      - pipelines.summarize.train
    outs:
      - artifacts/summarize/model
      - artifacts/summarize/training.json
      - artifacts/summarize/manifests/train.json
    plots:
      - artifacts/summarize/steps.csv:
          x: step
          y: loss
  summarize-evaluate:
    cmd: tuneloop stage evaluate summarize
    deps:
      - artifacts/tuneloop.json
      - artifacts/summarize/model
      - artifacts/summarize/data/test.jsonl
    params:
      - pipelines.summarize.data
      - pipelines.summarize.evaluate
    outs:
      - artifacts/summarize/predictions.jsonl
      - artifacts/summarize/manifests/evaluate.json
    metrics:
      - artifacts/summarize/metrics.json
  summarize-register:
    cmd: tuneloop stage register summarize
    deps:
      - artifacts/tuneloop.json
      - artifacts/summarize/model
      - artifacts/summarize/predictions.jsonl
      - artifacts/summarize/manifests/evaluate.json
    params:
      - pipelines.summarize.gate
    outs:
      - artifacts/summarize/verdict.json:
          cache: false
      - artifacts/summarize/report.html:
          cache: false
  sft-prepare:
    cmd: tuneloop stage prepare sft
    deps:
      - artifacts/tuneloop.json
      - ${pipelines.sft.data.train}
    params:
      - pipelines.sft.recipe
      - pipelines.sft.model
      - pipelines.sft.data
    outs:
      - artifacts/sft/data
      - artifacts/sft/manifests/prepare.json
  sft-train:
    cmd: tuneloop stage train sft
    deps:
      - artifacts/tuneloop.json
      - artifacts/sft/data/train.arrow
      - artifacts/sft/data/validation.arrow
      - artifacts/sft/data/tuneloop.json
      - artifacts/sft/data/trained_on.keys
    params:
      - pipelines.sft.model
      - pipelines.sft.train
    outs:
      - artifacts/sft/model
      - artifacts/sft/training.json
      - artifacts/sft/manifests/train.json
    plots:
      - artifacts/sft/steps.csv:
          x: step
          y: loss
  sft-evaluate:
    cmd: tuneloop stage evaluate sft
    deps:
      - artifacts/tuneloop.json
      - artifacts/sft/model
      - artifacts/sft/data/test.jsonl
    params:
      - pipelines.sft.data
      - pipelines.sft.evaluate
    outs:
      - artifacts/sft/predictions.jsonl
      - artifacts/sft/manifests/evaluate.json
    metrics:
      - artifacts/sft/metrics.json
  sft-register:
    cmd: tuneloop stage register sft
    deps:
      - artifacts/tuneloop.json
      - artifacts/sft/model
      - artifacts/sft/predictions.jsonl
      - artifacts/sft/manifests/evaluate.json
    params:
      - pipelines.sft.gate
    outs:
      - artifacts/sft/verdict.json:
          cache: false
      - artifacts/sft/report.html:
          cache: false
  ner-prepare:
    cmd: tuneloop stage prepare ner
    deps:
      - artifacts/tuneloop.json
      - ${pipelines.ner.data.train}
    params:
      - pipelines.ner.recipe
      - pipelines.ner.model
      - pipelines.ner.data
    outs:
      - artifacts/ner/data
      - artifacts/ner/manifests/prepare.json
  ner-train:
    cmd: tuneloop stage train ner
    deps:
      - artifacts/tuneloop.json
      - artifacts/ner/data/train.arrow
      - artifacts/ner/data/validation.arrow
      - artifacts/ner/data/tuneloop.json
      - artifacts/ner/data/trained_on.keys
    params:
      - pipelines.ner.model
      - pipelines.ner.train
    outs:
      - artifacts/ner/model
      - artifacts/ner/training.json
      - artifacts/ner/manifests/train.json
    plots:
      - artifacts/ner/steps.csv:
          x: step
          y: loss
  ner-evaluate:
    cmd: tuneloop stage evaluate ner
    deps:
      - artifacts/tuneloop.json
      - artifacts/ner/model
      - artifacts/ner/data/test.jsonl
    params:
      - pipelines.ner.data
      - pipelines.ner.evaluate
    outs:
      - artifacts/ner/predictions.jsonl
      - artifacts/ner/manifests/evaluate.json
    metrics:
      - artifacts/ner/metrics.json
  ner-register:
    cmd: tuneloop stage register ner
    deps:
      - artifacts/tuneloop.json
      - artifacts/ner/model
      - artifacts/ner/predictions.jsonl
      - artifacts/ner/manifests/evaluate.json
    params:
      - pipelines.ner.gate
    outs:
      - artifacts/ner/verdict.json:
          cache: false
      - artifacts/ner/report.html:
          cache: false
  tuneloop-link:
    desc: Written by `tuneloop sync` from params.yaml, like the stages that follow.
    cmd: tuneloop sync --check
    outs:
      - .tuneloop/linked:
          cache: false
  ppo-prepare:
    cmd: tuneloop stage prepare ppo
    deps:
      - artifacts/tuneloop.json
      - ${pipelines.ppo.data.train}
    params:
      - pipelines.ppo.recipe
      - pipelines.ppo.model
      - pipelines.ppo.data
      - pipelines.ppo.reward
      - pipelines.ppo.ppo
    outs:
      - artifacts/ppo/data
      - artifacts/ppo/manifests/prepare.json
  ppo-train:
    cmd: tuneloop stage train ppo
    deps:
      - artifacts/tuneloop.json
      - artifacts/ppo/data/train.arrow
      - artifacts/ppo/data/validation.arrow
      - artifacts/ppo/data/tuneloop.json
      - artifacts/ppo/data/trained_on.keys
    params:
      - pipelines.ppo.model
      - pipelines.ppo.reward
      - pipelines.ppo.ppo
      - pipelines.ppo.train
    outs:
      - artifacts/ppo/model
      - artifacts/ppo/training.json
      - artifacts/ppo/manifests/train.json
    plots:
      - artifacts/ppo/steps.csv:
          x: step
          y: loss
  ppo-evaluate:
    cmd: tuneloop stage evaluate ppo
    deps:
      - artifacts/tuneloop.json
      - artifacts/ppo/model
      - artifacts/ppo/data/test.jsonl
    params:
      - pipelines.ppo.data
      - pipelines.ppo.reward
      - pipelines.ppo.ppo
    outs:
      - artifacts/ppo/predictions.jsonl
      - artifacts/ppo/manifests/evaluate.json
    metrics:
      - artifacts/ppo/metrics.json
  ppo-register:
    cmd: tuneloop stage register ppo
    deps:
      - artifacts/tuneloop.json
      - artifacts/ppo/model
      - artifacts/ppo/predictions.jsonl
      - artifacts/ppo/manifests/evaluate.json
    outs:
      - artifacts/ppo/verdict.json:
          cache: false
      - artifacts/ppo/report.html:
          cache: false
  diffusion-prepare:
    cmd: tuneloop stage prepare diffusion
    deps:
      - artifacts/tuneloop.json
      - ${pipelines.diffusion.data.train}
    params:
      - pipelines.diffusion.recipe
      - pipelines.diffusion.model
      - pipelines.diffusion.data
    outs:
      - artifacts/diffusion/data
      - artifacts/diffusion/manifests/prepare.json
  diffusion-train:
    cmd: tuneloop stage train diffusion
    deps:
      - artifacts/tuneloop.json
      - artifacts/diffusion/data/train.arrow
      - artifacts/diffusion/data/validation.arrow
      - artifacts/diffusion/data/tuneloop.json
      - artifacts/diffusion/data/trained_on.keys
      - artifacts/diffusion/data/stream.json
    params:
      - pipelines.diffusion.model
      - pipelines.diffusion.train
    outs:
      - artifacts/diffusion/model
      - artifacts/diffusion/training.json
      - artifacts/diffusion/manifests/train.json
    plots:
      - artifacts/diffusion/steps.csv:
          x: step
          y: loss
  diffusion-evaluate:
    cmd: tuneloop stage evaluate diffusion
    deps:
      - artifacts/tuneloop.json
      - artifacts/diffusion/model
      - artifacts/diffusion/data/test.jsonl
    params:
      - pipelines.diffusion.data
      - pipelines.diffusion.evaluate
    outs:
      - artifacts/diffusion/predictions.jsonl
      - artifacts/diffusion/manifests/evaluate.json
    metrics:
      - artifacts/diffusion/metrics.json
  diffusion-register:
    cmd: tuneloop stage register diffusion
    deps:
      - artifacts/tuneloop.json
      - artifacts/diffusion/model
      - artifacts/diffusion/predictions.jsonl
      - artifacts/diffusion/manifests/evaluate.json
    outs:
      - artifacts/diffusion/verdict.json:
          cache: false
      - artifacts/diffusion/report.html:
          cache: false
