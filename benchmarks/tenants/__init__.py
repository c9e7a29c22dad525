"""Fair shares, limits and classes, measured through real routers."""
