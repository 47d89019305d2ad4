"""Phrase grounding: given a photo and a phrase, find the box."""
