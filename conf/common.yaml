optim:
  lr: ${paper.lr}
  batch_size: ${paper.batch_size}

hydra:
  run:
    dir: ${run_dir}
  sweep:
    dir: ${run_dir}
    subdir: ${job_folder:}  # named after the job's settings, so that a rerun finds it
  output_subdir: null  # Hydra would write there before a finished run could be refused
  job:
    name: cite
    chdir: false
