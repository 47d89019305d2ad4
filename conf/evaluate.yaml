defaults:
  - train
  - base_evaluate
  - _self_
