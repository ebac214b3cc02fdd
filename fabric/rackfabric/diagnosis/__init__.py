"""Judge a real cluster: the tests to run, their verdicts, and the parts that explain the slow ones."""
