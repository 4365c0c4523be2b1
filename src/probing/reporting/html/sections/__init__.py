"""The sections of a run's page, one module for each subject."""
