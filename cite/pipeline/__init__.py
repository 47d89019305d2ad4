"""Join samples to their features, and make batches of them."""
