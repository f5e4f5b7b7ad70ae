"""ProxyAgent: a model implements a Protocol, call by call or by writing its code."""
