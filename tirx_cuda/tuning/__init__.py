"""Choosing configs: the cost model, and the search and records that improve on it."""
