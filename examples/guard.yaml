trainer:
  callbacks:
    - class_path: precision_guard.PrecisionGuard
      init_args:
        every_n_steps: 10 # The default of 100 suits longer runs.
