"""Constants and functions that several test modules share."""
