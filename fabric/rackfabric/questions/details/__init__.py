"""The charts and files that show a cluster or a run in detail: wiring, links, flows and the timeline."""
