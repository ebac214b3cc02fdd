"""Joins collectives, routing and the solver: one clock for all jobs. Nothing here reads or prints.

From a job to its times, the modules are:

1. `planning/` chooses each transfer's algorithm, routes its phases as *loads*, and times them alone.
2. `simulation.py` holds the clock. `runner.py` starts a job's tasks in order, and `job_work.py` turns each
   phase or set of kernels into a *stream* (`streams.py`). `hardware.py` reroutes streams when parts fail.
3. `sharing.py` gives the streams their rates. `contention.py` tells it which streams share resources.
   Streams that move as wholes get steady rates from `in_step.py`, and the others go to `solving.py`.
   Too many flows become a few columns in `aggregation.py` and `copies.py`.
4. The result is a `Timeline`. `blame.py`, `job_band.py`, `shared_bottleneck.py` and `usage.py` read it.
"""
