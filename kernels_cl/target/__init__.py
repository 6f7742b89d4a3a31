"""What a device can do, as data."""
