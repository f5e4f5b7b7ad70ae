"""What runs in a container, between the host and the template."""
