"""Support for runs that earlier releases stored."""
