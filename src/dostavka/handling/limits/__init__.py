"""Limits: starts per period and handlers at once, across all processes.

A bucket is one limit, or one tenant's part of it. In the order in which a message meets them:

- `gate`: a worker finds the message's bucket, and asks for a permit.
- `allowances`: the starts and places that this process has reserved. A permit needs no round trip.
- `lines`: a message that gets none waits in its bucket's line, within the scheduler.
- `throttle`: what cannot start soon is stored in the inbox, and fetched when its turn is near.
- `limiter`, `reservations`: keep the allowances filled from the database.
"""
