# @package _global_
# CITE, with the entropy of the weights in place of L1.
defaults:
  - override /assign: learned
assign:
  penalty: entropy
