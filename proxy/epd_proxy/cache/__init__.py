"""Learns what each engine has cached from its KV events."""
