"""`unimq compare`: one workload on each broker, and a report of what was measured."""
