"""Routes that suit a phase's own traffic: `balanced` relaying and `adaptive` scale-out routing."""
