"""From workloads and targets to the cheapest design that meets them."""
