"""What random failures, and the worst single ones, cost."""
