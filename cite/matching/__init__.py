"""Grounding CLIP: decompose a caption, ground its entities, fuse the evidence, rank photos."""
