"""A product in which each row names its own matrix."""
