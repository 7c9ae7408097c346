"""Fills a group's prefix cache with blocks from another group, or from main memory. It needs no torch.

A block is known by its hash alone. A fill that fails or is late leaves fewer blocks in the cache, and the
scheduler computes the rest, so nothing here can fail a request.

The lender promises nothing and holds nothing back: each of its ranks serves whatever it has, from threads
that its steps never wait for. So neither side has anything to clean up when the other dies.

    rank 0       `mover` tells the ranks what the scheduler's pools hold; `fills` takes blocks to be filled
    every rank   `rank` obeys it: `inventory` finds blocks, `server` sends them and `pull` receives them
"""
