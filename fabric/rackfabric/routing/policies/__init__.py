"""One file for each way of weighing links. Transfers are striped over links in proportion to weight."""
