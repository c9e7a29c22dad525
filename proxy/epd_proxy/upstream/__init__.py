"""The router's one HTTP/1.1 client."""
