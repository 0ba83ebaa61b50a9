"""Random calls over the API, sensible and not. None may crash, hang or raise the wrong error.

Each area is a module whose `step(c)` makes a call or a few through a `Caller`.
"""
