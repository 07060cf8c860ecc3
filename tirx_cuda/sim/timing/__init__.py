"""Estimates the time of a launch. docs/architecture.md has the steps."""
