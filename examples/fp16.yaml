# Real fp16 on a CPU, where `precision: 16-mixed` would turn into bf16. On a GPU, use that flag instead of this file.
trainer:
  accelerator: cpu
  log_every_n_steps: 5
  plugins:
    - class_path: lightning.pytorch.plugins.MixedPrecision
      init_args:
        precision: 16-mixed
        device: cpu
