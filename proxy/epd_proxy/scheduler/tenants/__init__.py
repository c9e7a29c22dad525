"""Divides the engines among tenants, and keeps each within its limits."""
