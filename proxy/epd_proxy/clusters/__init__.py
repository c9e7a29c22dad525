"""The clusters behind an endpoint: which serve each model, their health, and the split."""
