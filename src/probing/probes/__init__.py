"""Probe training: the estimator interface, cross-validation and the LightningModule."""
