"""Turns prompts into tokens, and made-up tokens into text."""
