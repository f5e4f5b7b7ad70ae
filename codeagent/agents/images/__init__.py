"""Agents that read, change and draw images."""
