"""Real agents and harnesses against the server. `make test-clients` installs and runs them."""
