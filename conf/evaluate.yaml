defaults:
  - train
  - _self_

checkpoint: ???  # a run's model/ folder
split: test
proposals_folder: null  # for a model trained with proposals=files, if they are elsewhere now
