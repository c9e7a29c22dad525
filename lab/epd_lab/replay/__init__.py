"""Sends a trace to a live endpoint."""
