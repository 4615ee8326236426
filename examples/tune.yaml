# apir-tune search examples/tune.yaml --output search
# The script knows nothing of the search: apir gives it each candidate's settings, times its steps and caps its memory.
command: [tune_job.py]
devices_per_node: 2
batch_size: 16

search:
  dp: auto
  fsdp: auto
  tp: auto
  zero_stage: [2, 3]
  micro_batch_size: [8, 4, 1]
  recompute: [none, full]

metric:
  warmup: 2
  steps: 10

limits:
  trials: 6
  trial_time: 3min
  memory: 33MiB

final:
  args: [--steps, 100]
