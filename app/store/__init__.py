"""All that the server keeps between requests.

`client` is what an API calls. `sql/` has the tables and the transactions on them, and `storage/` runs those
and holds files' contents. `worker` sees background tasks through, whichever replica began them.
"""
