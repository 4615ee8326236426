version: 1
command: [job.py, --config, job.yaml, --tag, 010, --amp, no]
env: {STAGE: 1.10, QUIET: yes}
devices_per_node: 1
batch_size: 1e1
model: {layers: 4}
search:
  micro_batch_size: [5, 10]
  recompute: [off, Full]
  own: {lr: [1e-3, 0.5], fused: true, kernel: null}
flags:
  micro_batch_size: --rows
  recompute: {none: [], full: [--recompute, full]}
  fused: [--fused, "{}"]
job_config:
  path: job.yaml
  keys: {lr: [optim.lr], kernel: {none: {optim.kernel: [1, 2.5]}}, microbatches: accumulate}
metric:
  pattern: 'speed: ([\d,.]+)'
  direction: Maximize
  name: speed
  warmup: 1
  steps: 3
  memory_pattern: 'memory (\d+)'
  memory_unit: MiB
limits: {trial_time: 2 min, memory: 1.5GiB}
prune: {slower: off}
trial: {args: [--steps, 05], env: {SAVE: off}, set: {steps: 1e2, save: no}}
