"""How the core talks to Dask.

`workers` finds the workers that a graph is planned for. `task` builds tasks that carry their
placement, `plugin` applies that placement on the scheduler, and `serialize` moves blocks between
workers. `reporter`, `events` and `progress` bring measurements back to the user.

Much of this rests on private parts of Dask. A test in tests/runtime pins each such use.
"""
