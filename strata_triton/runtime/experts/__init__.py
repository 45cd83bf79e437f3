"""The routed experts: where their weights are, how they move, and the executors that compute them."""
