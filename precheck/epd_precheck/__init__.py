"""Checks whether a host can serve. Standard library only, on Python 3.10 and later."""

# Spelled out because a zipapp has no installed metadata. A test ties it to the distribution's.
VERSION = "0.2.0"
