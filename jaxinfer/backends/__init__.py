"""Chooses the route for a device, and holds the routes for GPUs."""
