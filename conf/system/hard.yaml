# @package _global_
# CITE, with hard attention.
defaults:
  - override /assign: learned
assign:
  hard: true
