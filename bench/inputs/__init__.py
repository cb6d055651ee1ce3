"""Makes the values that a network is run on: seeded ones, or those that the user gives."""
