"""Turn arguments and Hydra configs into plain values, and print the results."""
