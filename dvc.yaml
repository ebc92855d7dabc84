stages:
  sample-data:
    desc: Seeded, synthetic rows. Edits to them are kept; delete a file to have it made again.
    cmd: tuneloop sample data
    outs:
      - data/tickets.jsonl:
          persist: true
  tuneloop-check:
    desc: Written by `tuneloop sync` from params.yaml, like each stage that calls `tuneloop stage`.
    cmd: tuneloop sync --check
    deps:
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
