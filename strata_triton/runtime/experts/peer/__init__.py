"""The model's side of its peers: worker processes, here or on other machines, that compute the experts they hold."""
