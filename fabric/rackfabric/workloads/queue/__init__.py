"""A queue of tenants over weeks: who starts when and where, how fast they run, and what failures cost."""
