"""Finds out whose a request is: by its key, or by the word of an endpoint's router."""
