"""Proves a live cluster, by trials that one of its routers runs."""
