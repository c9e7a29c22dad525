"""The `elastic` policy, which takes the option that makes the fewest requests miss.

`weights` has the formula. `engine_forecast` says what an engine's present work can bear, `arrivals`
what its time is worth to requests yet to come, `costs` what one more request would cost there,
`options` which pair is cheapest, and `policy` whether to take it yet.
"""
