"""The wire format: the only part of the guest that the host imports."""
