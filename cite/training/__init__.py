"""Pair sampling, the DataModule, the LightningModule and the schedule."""
