"""Plans, and the planner that makes them."""
