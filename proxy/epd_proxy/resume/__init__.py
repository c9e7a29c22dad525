"""Continues a broken stream on another engine. Nothing here does I/O.

`journal` keeps what the client was sent, and `gate` keeps a failing engine's last words out of
it. After a break, a `splice` reads the journal into a `transcript`, `methods` says what to try,
and `continuation` builds the request. Another splice then fits the new stream onto the old one.
"""
