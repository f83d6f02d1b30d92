"""The fast Jacobian of each kind of operation, one kind to a file."""
