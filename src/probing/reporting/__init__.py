"""Presentation of results in the terminal, TensorBoard, figures and HTML pages."""
