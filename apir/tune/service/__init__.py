"""`apir-tune serve`. Only `command` can be imported without the optional group `tune`."""
