"""Running a model: the step loop, the KV cache, the routed experts, and the plan that fits them into memory."""
