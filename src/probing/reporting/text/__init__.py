"""Text that the terminal, notebooks and HTML pages share."""
